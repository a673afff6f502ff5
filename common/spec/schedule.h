// The rules and the formulas of `optimizer.schedule`.

#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The part of CheckRun that concerns the schedule. `steps` is 0 while the run's length is unknown.
absl::Status CheckSchedule(const v1::Optimizer::Schedule& schedule, int steps);

// The scheduled learning rate of `step`, which counts from 1, in a job of `steps` steps.
double LearningRate(const v1::Optimizer& optimizer, int64_t step, int64_t steps);

}  // namespace lockstep
