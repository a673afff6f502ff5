#include "worker/engine/train/replayer.h"

#include <array>

namespace lockstep {
namespace {

// Libraries make their handles, workspaces and connections in these, which no recording can hold.
constexpr int kPassesBeforeRecording = 2;

bool Has(const Node& node, Argument::Kind kind) {
  return std::ranges::count(node.arguments, kind, &Argument::kind) > 0;
}

bool Draws(const Node& node) {
  const Argument* rate = FindArgument(node, BaseName(node) == "attention" ? "dropout_p" : "p");
  return Has(node, Argument::kRandomKey) &&
         (rate == nullptr || !rate->constant.isScalar() || !rate->constant.toScalar().equal(0));
}

}  // namespace

PassResult Replayer::Run(const Key& key, const std::vector<at::Tensor>& inputs,
                         const std::function<PassResult()>& pass) {
  // NCCL wants a collective replayed by all of its ranks, or by none.
  std::array<int64_t, 1> unlike = {key && key == key_ ? 0 : 1};
  world_.SumIntegers(unlike);
  if (unlike[0] > 0) {
    if (!replay_) key_ = key;
    repeats_ = 1;
    return pass();
  }
  if (replay_) {
    for (size_t i = 0; i < inputs.size(); ++i) inputs_[i].copy_(inputs[i]);
  } else {
    if (++repeats_ <= kPassesBeforeRecording) return pass();
    inputs_ = inputs;
    replay_ = record_([this, pass] { result_ = pass(); });
  }
  replay_();
  return result_;
}

std::string WhyNoReplay(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (Draws(node)) return Describe(node) + " draws new random numbers in each step";
    if (Has(node, Argument::kStep)) return Describe(node) + " depends on the step's number";
    if (node.op.hasTag(at::Tag::data_dependent_output) || BaseName(node) == "item" ||
        (node.op.hasTag(at::Tag::dynamic_output_shape) && BaseName(node) != "index"))
      return Describe(node) + " makes the host wait for the device";
  }
  return "";
}

}  // namespace lockstep
