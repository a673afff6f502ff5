#include "worker/engine/execute/cuda_graph_runner.h"

#include <array>

#include "absl/cleanup/cleanup.h"
#include "worker/engine/comm/timed_scope.h"

namespace lockstep {
namespace {

// Libraries create handles, workspaces and connections in the first passes, which a capture
// forbids.
constexpr int kPassesBeforeCapture = 2;

}  // namespace

PassResult CudaGraphRunner::Run(const Key& key, const std::vector<at::Tensor>& inputs,
                                const std::function<PassResult()>& pass) {
  // NCCL requires that all ranks of a collective launch it from a graph, or that none does.
  std::array<int64_t, 1> unlike = {key && key == key_ ? 0 : 1};
  world_.SumIntegers(unlike);
  if (unlike[0] > 0) {
    Drop();
    key_ = key;
    repeats_ = 1;
    return pass();
  }
  if (launch_) {
    for (size_t i = 0; i < inputs.size(); ++i) inputs_[i].copy_(inputs[i]);
  } else {
    if (++repeats_ <= kPassesBeforeCapture) return pass();
    inputs_ = inputs;
    // An event that is recorded during a capture cannot be asked for its time.
    const absl::Cleanup restore = [timeline = UseTimeline(nullptr)] { UseTimeline(timeline); };
    launch_ = capture_([this, pass] { result_ = pass(); });
  }
  const TimedScope timed(kCompute, "launch the CUDA graph",
                         world_.size() > 1 ? "a collective of the CUDA graph" : "");
  launch_();
  return result_;
}

void CudaGraphRunner::Drop() {
  result_ = {};
  inputs_.clear();
  launch_ = nullptr;
}

}  // namespace lockstep
