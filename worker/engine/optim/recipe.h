// What a job's optimizer settings mean for each step and parameter.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/spec/schedule.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/graph/signature.h"
#include "worker/engine/optim/update_rule.h"

namespace lockstep {

// The optimizer's settings for one parameter.
struct ParameterRule {
  double weight_decay = 0;
  double lr_scale = 1;
  // The parameter gets no gradient in the first so many steps.
  int64_t frozen_steps = 0;
  // Null stands for the rule that the job's `optimizer` names.
  std::shared_ptr<const UpdateRule> update = nullptr;
};

// The weight decay of parameters that no group changes.
double WeightDecay(const v1::Optimizer& optimizer);

// Returns the settings of each tensor of `state`, from the first of the optimizer's groups that
// matches it. A group that sets `frozen` also changes the tensor's `requires_grad`. With
// `optimizer.muon`, `is_hidden` must be the graph's HiddenMatrices.
absl::StatusOr<std::vector<ParameterRule>> ApplyGroups(const v1::Optimizer& optimizer,
                                                       std::vector<State>& state,
                                                       const std::vector<bool>& is_hidden = {});

}  // namespace lockstep
