#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "worker/engine/execute/executor.h"

namespace lockstep {

// Records a pass that keeps repeating, and from then on replays it in place of each one like it.
// A recording keeps the memory of its pass, so any other pass drops it first.
class Replayer {
 public:
  // Records what a function queues on the device, and gives a function that runs it.
  using Recorder = std::function<std::function<void()>(const std::function<void()>&)>;
  // Every number that the host puts into a pass. Empty for a pass that must run as it is.
  using Key = std::optional<std::vector<double>>;

  // `world` must outlive the replayer.
  Replayer(Communicator& world, Recorder record) : world_(world), record_(std::move(record)) {}

  // Collective. `inputs` are the only tensors that `pass` finds in new places each time. The
  // result's tensors hold until the next call.
  PassResult Run(const Key& key, const std::vector<at::Tensor>& inputs,
                 const std::function<PassResult()>& pass);

  // Before a pass that does not come through Run.
  void Drop();

 private:
  Communicator& world_;
  Recorder record_;
  // That of the last `repeats_` passes.
  Key key_;
  int repeats_ = 0;
  std::function<void()> replay_;
  std::vector<at::Tensor> inputs_;
  PassResult result_;
};

}  // namespace lockstep
