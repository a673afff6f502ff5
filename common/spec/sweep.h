#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

inline constexpr int kMaxSweepRuns = 100;

// Returns a run for each combination of the values in `job.sweep`. The paths count in alphabetical
// order, and the last one changes fastest. A run's name, such as "lr=0.001,rank=8", is safe as that
// of a folder, and its own `sweep` has just its value for each path.
absl::StatusOr<std::vector<v1::JobSpec>> ExpandSweep(const v1::JobSpec& job);

}  // namespace lockstep
