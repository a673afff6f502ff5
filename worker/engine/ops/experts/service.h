#pragma once

// One call of a layer's experts on one rank: it sends the rank's routed rows to their experts,
// computes the rank's own experts for all peers, and returns the results. See experts.h.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <span>
#include <vector>

#include "worker/engine/ops/experts/experts.h"
#include "worker/engine/ops/experts/gate.h"

namespace lockstep {

// A *source* is a peer, this rank included, as the sender of rows. The methods are collective.
class ExpertService : public torch::CustomClassHolder {
 public:
  using Tensors = std::vector<at::Tensor>;

  struct Settings {
    bool is_transposed = false;
    Gate gate;
    bool adds_down_bias = true;
    bool differentiates_rows = true;
  };

  // `loads` has the number of this rank's routed rows for each of the layer's experts.
  ExpertService(ExpertPeers peers, std::vector<int64_t> loads, Settings settings);

  // `stacks` are this rank's: up, its bias, down and its bias. The biases may be undefined.
  at::Tensor Forward(const at::Tensor& routed, const Tensors& stacks);
  // Returns the gradients of the routed rows and of the stacks, where those need one.
  Tensors Backward(const at::Tensor& gradient, const Tensors& stacks);

 private:
  // The rows that one source has for some consecutive experts of this rank.
  struct Task {
    int64_t first_expert = 0;
    std::vector<int64_t> loads;
    int64_t first_row = 0;
    int64_t rows = 0;
    // What goes into and comes out of each of the two maps, and the gradients of the latter.
    at::Tensor into_up = {}, from_up = {}, into_down = {}, of_up = {}, of_down = {};
  };
  // Computes a task's rows of the results from its rows of what has arrived.
  using Work = std::function<void(Task& task, const at::Tensor& arrived, const at::Tensor& result)>;

  // Takes `routed` to the experts, does the work there, and returns its results in the same order.
  // Without `returns` there are none. `meanwhile` runs while the last of them travel.
  at::Tensor RoundTrip(const at::Tensor& routed, bool returns, const Work& work,
                       const std::function<void()>& meanwhile);
  // Returns the gradient of one of the stacks, whose index in `stacks` is `which`.
  at::Tensor StackGradient(const at::Tensor& stack, size_t which) const;

  const ExpertPeers peers_;
  const Settings settings_;
  // By peer, the number of routed rows that go to it.
  std::vector<int64_t> sent_;
  // By source. All sources have tasks for the same experts.
  std::vector<std::vector<Task>> tasks_;
  std::vector<std::vector<int64_t>> loads_;
};

}  // namespace lockstep
