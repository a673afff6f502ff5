// What a job's optimizer settings mean for each step and parameter.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/graph/signature.h"

namespace lockstep {

struct ParameterRule {
  double weight_decay = 0;
  double lr_scale = 1;
  int64_t frozen_steps = 0;
};

// A rule for each entry of `state`. Clears `requires_grad` where a group is frozen.
absl::StatusOr<std::vector<ParameterRule>> ApplyGroups(const v1::Optimizer& optimizer,
                                                       std::vector<State>& state);

// Of `step`, from 1, in a job of `steps`.
double LearningRate(const v1::Optimizer& optimizer, int64_t step, int64_t steps);

}  // namespace lockstep
