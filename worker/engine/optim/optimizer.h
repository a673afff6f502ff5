#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/optim/recipe.h"
#include "worker/engine/state/parameters.h"

namespace lockstep {

// AdamW or SGD on a rank's shards, by LibTorch's fused kernels. As in PyTorch, a parameter with no
// gradient is skipped altogether, and has no state before its first update.
class Optimizer {
 public:
  struct Memory {
    int64_t updates = 0;
    // In the order of StateNames, and laid out as the parameter.
    std::vector<DistributedTensor> tensors;
  };

  // `rules` has one for each entry of the graph's state.
  Optimizer(v1::Optimizer spec, std::vector<ParameterRule> rules)
      : spec_(std::move(spec)), rules_(std::move(rules)) {}

  // The names of the tensors that the rule keeps for each parameter.
  static std::vector<std::string> StateNames(const v1::Optimizer& spec);

  // Gradients are by parameter, and are changed in place. `norm` is that of all of them.
  using Gradients = std::map<int, DistributedTensor>;
  void Clip(const Gradients& gradients, const at::Tensor& norm) const;
  // LARC's change to one gradient, by the norms of its whole tensor. It takes over the weight
  // decay.
  void Adapt(int parameter, const at::Tensor& weight, const at::Tensor& gradient,
             double weight_norm, double gradient_norm, double learning_rate) const;
  void Step(const Parameters& parameters, const Gradients& gradients, double learning_rate);

  // Gives a parameter the state of one that has had `updates`, as zeros laid out like `flat`.
  const Memory& Remember(int parameter, const DistributedTensor& flat, int64_t updates);
  // By parameter.
  const std::map<int, Memory>& memory() const { return memory_; }

 private:
  v1::Optimizer spec_;
  std::vector<ParameterRule> rules_;
  std::map<int, Memory> memory_;
};

}  // namespace lockstep
