#include "worker/engine/train/executor.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <set>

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
      : setting_(setting), parameters_(setting.parameters) {}

  void Run(const Action& action) {
    switch (action.kind) {
      case Action::kGather:
        return parameters_.StartGather(action.bucket);
      case Action::kFree:
        return parameters_.Free(action.bucket);
      case Action::kForward:
        return Forward(action);
      case Action::kBackward:
        return Backward(action.unit);
      case Action::kScatter:
        return Scatter(action);
      case Action::kFold:
        return reducers_.at(action.bucket)->Fold(action.round, action.unit);
      case Action::kCombine:
        return reducers_.at(action.bucket)->Combine();
      case Action::kSpread:
        return reducers_.at(action.bucket)->Spread();
    }
  }

  PassResult Finish() {
    for (const auto& [bucket, reducer] : reducers_) {
      const at::Tensor shard = reducer->Finish();
      for (const Bucket::Member& member : parameters_.buckets()[bucket].members) {
        if (!reached_.contains(member.parameter)) continue;
        result_.gradients.emplace(member.parameter, parameters_.Flat(member.parameter, shard));
      }
    }
    return std::move(result_);
  }

 private:
  const std::vector<int>& AwaitParameters(int unit) {
    const std::vector<int>& wanted = setting_.flow.units[unit].parameters;
    for (const int parameter : wanted) parameters_.AwaitGather(parameters_.BucketOf(parameter));
    return wanted;
  }

  void Forward(const Action& action) {
    if (action.unit == 0) tile_ = setting_.start_round(action.round);
    const std::vector<int>& wanted = AwaitParameters(action.unit);
    if (!tile_.run) return;
    std::vector<at::Tensor> leaves;
    leaves.reserve(wanted.size());
    for (const int parameter : wanted) {
      leaves.push_back(parameters_.Whole(parameter).requires_grad_(setting_.is_trained(parameter)));
    }
    tile_.run->Forward(action.unit, std::move(leaves));
    if (action.unit + 1 == std::ssize(setting_.flow.units)) {
      result_.losses[action.round] = tile_.run->EndForward(tile_.weight);
    }
  }

  void Backward(int unit) {
    const std::vector<int>& wanted = AwaitParameters(unit);
    if (!tile_.run) return;
    std::vector<at::Tensor> gradients = tile_.run->Backward(unit);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!gradients[i].defined()) continue;
      unsent_[wanted[i]] = std::exchange(gradients[i], {}).reshape(-1);
      reached_.insert(wanted[i]);
    }
  }

  void Scatter(const Action& action) {
    std::unique_ptr<Reducer>& reducer = reducers_[action.bucket];
    if (!reducer) reducer = setting_.make_reducer(action.bucket);
    const Bucket& bucket = parameters_.buckets()[action.bucket];
    const GradientSource source = [&](int64_t begin, int64_t length) {
      return Pack(bucket, unsent_, begin, length, parameters_.options(action.bucket));
    };
    reducer->Scatter(action.round, action.unit, tile_.run ? source : nullptr);
    for (const Bucket::Member& member : bucket.members) unsent_.erase(member.parameter);
  }

  const PassSetting& setting_;
  Parameters& parameters_;
  TileWork tile_;
  std::map<int, at::Tensor> unsent_;  // By parameter, and 1-D.
  // The graph decides which parameters get a gradient, so every rank finds the same.
  std::set<int> reached_;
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
