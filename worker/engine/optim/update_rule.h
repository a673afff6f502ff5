#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Parameters that take one step with the same settings, so that one kernel may update them all.
struct UpdateBatch {
  double learning_rate = 0;
  double weight_decay = 0;
  // How many updates each parameter will have had after this one.
  int64_t step = 0;
  std::vector<at::Tensor> weights = {};
  std::vector<at::Tensor> gradients = {};
  // `state[slot][i]` belongs to `weights[i]`, with slots in the order of StateNames.
  std::vector<std::vector<at::Tensor>> state = {};
};

// How a parameter changes with its gradient, such as by AdamW. The optimizer keeps the rule's
// state, shards it as the parameter is sharded, and saves it in checkpoints.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  // The names of the tensors that the rule keeps for each parameter. Each starts as zeros.
  virtual std::vector<std::string> StateNames() const = 0;

  // By default a rule gets 1-D shards, and must treat each element on its own, since the shards
  // depend on the mesh. A rule that returns true gets one parameter at a time, with its gradient
  // and state, whole and in the parameter's shape, on one rank. Of a stack it gets one expert.
  virtual bool NeedsWholeTensor() const { return false; }

  // A rule that mixes the elements of one tensor only can leave the others sharded. If it returns a
  // dtype here, Prepare overwrites the shards of the gradients. One rank then gets each of those
  // whole, in that dtype, and Apply gets the shards of what Mix makes of it.
  virtual std::optional<at::ScalarType> MixesIn(at::ScalarType /*of_weights*/) const {
    return std::nullopt;
  }
  virtual void Prepare(const UpdateBatch& /*batch*/) const {}
  virtual at::Tensor Mix(const at::Tensor& whole) const { return whole; }

  // Changes the weights and the state in place. It may overwrite the gradients.
  virtual void Apply(const UpdateBatch& batch) const = 0;
};

// The rule that a job's `optimizer` names: AdamW or SGD, by LibTorch's fused kernels.
std::shared_ptr<const UpdateRule> MakeUpdateRule(const v1::Optimizer& spec);

}  // namespace lockstep
