#include "worker/engine/execute/cuda_graph_runner.h"

#include <array>

#include "absl/cleanup/cleanup.h"
#include "worker/engine/comm/span.h"

namespace lockstep {
namespace {

// Libraries make their handles, workspaces and connections in these, which no recording can hold.
constexpr int kPassesBeforeRecording = 2;

}  // namespace

PassResult Replayer::Run(const Key& key, const std::vector<at::Tensor>& inputs,
                         const std::function<PassResult()>& pass) {
  // NCCL wants a collective replayed by all of its ranks, or by none.
  std::array<int64_t, 1> unlike = {key && key == key_ ? 0 : 1};
  world_.SumIntegers(unlike);
  if (unlike[0] > 0) {
    Drop();
    key_ = key;
    repeats_ = 1;
    return pass();
  }
  if (replay_) {
    for (size_t i = 0; i < inputs.size(); ++i) inputs_[i].copy_(inputs[i]);
  } else {
    if (++repeats_ <= kPassesBeforeRecording) return pass();
    inputs_ = inputs;
    // An event within a recording cannot be asked for its time.
    const absl::Cleanup restore = [timeline = UseTimeline(nullptr)] { UseTimeline(timeline); };
    replay_ = record_([this, pass] { result_ = pass(); });
  }
  const Span span(kCompute, "replay", world_.size() > 1 ? "a collective of the CUDA graph" : "");
  replay_();
  return result_;
}

void Replayer::Drop() {
  result_ = {};
  inputs_.clear();
  replay_ = nullptr;
}

}  // namespace lockstep
