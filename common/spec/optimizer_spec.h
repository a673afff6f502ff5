#pragma once

// The defaults and the checks of a job's `optimizer`. Its schedule has those of schedule.h.

#include "absl/status/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

void FillOptimizerDefaults(v1::Optimizer& optimizer);

// `optimizer` must have its defaults.
absl::Status CheckOptimizer(const v1::Optimizer& optimizer);

}  // namespace lockstep
