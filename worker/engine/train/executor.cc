#include "worker/engine/train/executor.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace lockstep {
namespace {

// Lays elements [begin, begin + length) of a bucket's gradients out flat, with zeros where there is
// none.
at::Tensor Pack(const Bucket& bucket, const std::map<int, at::Tensor>& gradients, int64_t begin,
                int64_t length, const at::TensorOptions& options) {
  at::Tensor flat = at::empty({length}, options);
  int64_t filled = 0;
  for (const Bucket::Member& member : bucket.members) {
    const auto gradient = gradients.find(member.parameter);
    const int64_t from = std::max<int64_t>(member.offset - begin, 0);
    const int64_t to = std::min(member.offset + member.elements - begin, length);
    if (gradient == gradients.end() || from >= to) continue;
    if (filled < from) flat.slice(0, filled, from).zero_();
    flat.slice(0, from, to)
        .copy_(gradient->second.narrow(0, from + begin - member.offset, to - from));
    filled = to;
  }
  if (filled < length) flat.slice(0, filled).zero_();
  return flat;
}

class Executor {
 public:
  explicit Executor(const PassSetting& setting)
      : setting_(setting),
        parameters_(setting.parameters),
        incoming_(setting.flow.Crossing(setting.stage.begin())),
        outgoing_(setting.flow.Crossing(setting.stage.end())) {}

  void Run(const Action& action) {
    switch (action.kind) {
      case Action::kGather:
        return parameters_.StartGather(action.bucket);
      case Action::kFree:
        return parameters_.Free(action.bucket);
      case Action::kForward:
        return Forward(action);
      case Action::kBackward:
        return Backward(action);
      case Action::kScatter:
        return Scatter(action);
      case Action::kFold:
        return reducers_.at(action.bucket)->Fold(action.round, action.unit);
      case Action::kCombine:
        return reducers_.at(action.bucket)->Combine();
      case Action::kSpread:
        return reducers_.at(action.bucket)->Spread();
      default:
        return Cross(action);
    }
  }

  PassResult Finish() {
    for (const auto& [bucket, reducer] : reducers_) result_.gradients[bucket] = reducer->Finish();
    for (std::optional<Link>* link : {&setting_.links.values_out, &setting_.links.gradients_out}) {
      if (*link) (*link)->Flush();
    }
    return std::move(result_);
  }

 private:
  const std::vector<int>& AwaitParameters(int unit) {
    const std::vector<int>& wanted = setting_.flow.units[unit].parameters;
    for (const int parameter : wanted) parameters_.AwaitGather(parameters_.BucketOf(parameter));
    return wanted;
  }

  // Null if the rank has no tile in the round.
  TileRun* RunOf(int round) {
    if (!tiles_.contains(round)) tiles_[round] = setting_.start_round(round);
    return tiles_[round].run.get();
  }

  void Cross(const Action& action) {
    TileRun* run = RunOf(action.round);
    if (run == nullptr) return;
    Links& links = setting_.links;
    if (action.kind == Action::kReceiveValues)
      run->PutValues(incoming_, links.values_in->Receive(incoming_.size()));
    if (action.kind == Action::kSendValues) links.values_out->Send(run->TakeValues(outgoing_));
    if (action.kind == Action::kReceiveGradients)
      run->PutGradients(outgoing_, links.gradients_in->Receive(outgoing_.size()));
    if (action.kind == Action::kSendGradients)
      links.gradients_out->Send(run->TakeGradients(incoming_));
  }

  void Forward(const Action& action) {
    TileRun* run = RunOf(action.round);
    const std::vector<int>& wanted = AwaitParameters(action.unit);
    if (run == nullptr) return;
    std::vector<at::Tensor> leaves;
    leaves.reserve(wanted.size());
    for (const int parameter : wanted) {
      leaves.push_back(parameters_.Whole(parameter).requires_grad_(setting_.is_trained(parameter)));
    }
    run->Forward(action.unit, std::move(leaves));
    if (action.unit + 1 == std::ssize(setting_.flow.units)) {
      result_.losses[action.round] = run->EndForward(tiles_[action.round].weight);
    }
  }

  void Backward(const Action& action) {
    TileRun* run = RunOf(action.round);
    const std::vector<int>& wanted = AwaitParameters(action.unit);
    if (run == nullptr) return;
    std::vector<at::Tensor> gradients = run->Backward(action.unit);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!gradients[i].defined()) continue;
      unsent_[wanted[i]] = std::exchange(gradients[i], {}).reshape(-1);
      result_.reached.insert(wanted[i]);
    }
  }

  void Scatter(const Action& action) {
    std::unique_ptr<Reducer>& reducer = reducers_[action.bucket];
    if (!reducer) reducer = setting_.make_reducer(action.bucket);
    const Bucket& bucket = parameters_.buckets()[action.bucket];
    const GradientSource source = [&](int64_t begin, int64_t length) {
      return Pack(bucket, unsent_, begin, length, parameters_.options(action.bucket));
    };
    reducer->Scatter(action.round, action.unit, RunOf(action.round) != nullptr ? source : nullptr);
    for (const Bucket::Member& member : bucket.members) unsent_.erase(member.parameter);
  }

  const PassSetting& setting_;
  Parameters& parameters_;
  std::vector<ValueId> incoming_;
  std::vector<ValueId> outgoing_;
  std::map<int, TileWork> tiles_;     // By round.
  std::map<int, at::Tensor> unsent_;  // By parameter, and 1-D.
  std::map<int, std::unique_ptr<Reducer>> reducers_;
  PassResult result_;
};

}  // namespace

PassResult Execute(std::span<const Action> actions, const PassSetting& setting) {
  Executor executor(setting);
  for (const Action& action : actions) executor.Run(action);
  return executor.Finish();
}

}  // namespace lockstep
