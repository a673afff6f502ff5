#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "worker/engine/execute/executor.h"

namespace lockstep {

// Captures a pass that keeps repeating as a CUDA graph, and launches that graph in place of each
// later pass like it. A graph keeps the memory of its pass, so any other pass frees it first.
class CudaGraphRunner {
 public:
  // Captures the work that a function queues on the device, and returns a function that launches
  // it.
  using Capture = std::function<std::function<void()>(const std::function<void()>&)>;
  // Every number that the host builds into a pass's kernels: passes with equal keys are alike. A
  // pass that must not be captured has no key.
  using Key = std::optional<std::vector<double>>;

  // `world` must outlive the runner.
  CudaGraphRunner(Communicator& world, Capture capture)
      : world_(world), capture_(std::move(capture)) {}

  // Collective. `inputs` must be the only tensors whose addresses change between like passes. The
  // result's tensors are valid until the next call.
  PassResult Run(const Key& key, const std::vector<at::Tensor>& inputs,
                 const std::function<PassResult()>& pass);

  // Frees the graph. Call it before a pass that does not go through Run.
  void Drop();

 private:
  Communicator& world_;
  Capture capture_;
  Key key_;  // The last `repeats_` passes had this key.
  int repeats_ = 0;
  std::function<void()> launch_;
  std::vector<at::Tensor> inputs_;
  PassResult result_;
};

}  // namespace lockstep
