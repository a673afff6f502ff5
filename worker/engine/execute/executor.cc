#include "worker/engine/execute/executor.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "worker/engine/comm/timed_scope.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/observe/layer_tracker.h"

namespace lockstep {
namespace {

// Packs the gradients of a bucket's parameters as the bucket is laid out, and returns elements
// [begin, begin + length) of that. Padding and parameters with no gradient give zeros.
at::Tensor Flatten(const Bucket& bucket, const std::map<int, at::Tensor>& gradients, size_t subtree,
                   int64_t begin, int64_t length, const at::TensorOptions& options) {
  std::vector<Portion> portions;
  for (const Bucket::Member& member : bucket.members) {
    const auto gradient = gradients.find(member.parameter);
    const int64_t from = std::max<int64_t>(member.offset - begin, 0);
    const int64_t to = std::min(member.offset + member.elements - begin, length);
    if (gradient == gradients.end() || from >= to) continue;
    const int64_t first =
        static_cast<int64_t>(subtree) * member.elements + from + begin - member.offset;
    portions.push_back({gradient->second.narrow(0, first, to - from).contiguous(), from});
  }
  // A stack that is taken whole needs no copy. A part of it would keep all the rest alive.
  if (bucket.is_stack && portions.size() == 1 && portions[0].values.dtype() == options.dtype() &&
      portions[0].values.numel() == length &&
      gradients.at(bucket.members[0].parameter).numel() == length)
    return portions[0].values;
  at::Tensor flat = at::empty({length}, options);
  Pack(portions, flat);
  return flat;
}

std::string Describe(const Action& action, const Graph& graph) {
  const auto of_unit = [&](const char* what) { return what + graph.units[action.unit].name; };
  const auto of_bucket = [&](const char* what) { return what + std::to_string(action.bucket); };
  switch (action.kind) {
    case Action::kForward:
      return of_unit("forward ");
    case Action::kBackward:
      return of_unit("backward ");
    case Action::kAllGather:
      return of_bucket("all-gather bucket ");
    case Action::kFree:
      return of_bucket("free bucket ");
    case Action::kReduceScatter:
    case Action::kSecondHop:
    case Action::kAccumulate:
    case Action::kReduceAcrossGroups:
    case Action::kAllGatherTotal:
      return of_bucket("reduce bucket ");
    default:
      return "exchange with a neighbouring stage";
  }
}

}  // namespace

Executor::Executor(std::span<const Action> actions, PassSetting setting)
    : actions_(actions),
      setting_(std::move(setting)),
      flow_(setting_.layout.flow),
      parameters_(setting_.parameters),
      width_(std::ranges::max(actions, {}, &Action::rounds).rounds),
      incoming_(flow_.Crossing(setting_.layout.stage.begin())),
      outgoing_(flow_.Crossing(setting_.layout.stage.end())) {}

void Executor::RunForwards() {
  for (auto left = std::ranges::count(actions_, Action::kForward, &Action::kind); left > 0;
       actions_ = actions_.subspan(1)) {
    Run(actions_[0]);
    if (actions_[0].kind == Action::kForward) --left;
  }
}

PassResult Executor::Finish() {
  for (const Action& action : std::exchange(actions_, {})) Run(action);
  for (const auto& [bucket, reducer] : reducers_) result_.gradients[bucket] = reducer->Finish();
  return std::move(result_);
}

void Executor::Run(const Action& action) {
  if (!setting_.syncs && action.kind >= Action::kReduceScatter &&
      action.kind <= Action::kAllGatherTotal)
    return;
  const bool computes = action.kind == Action::kForward || action.kind == Action::kBackward;
  const TimedScope timed(computes ? kCompute : kCommunication,
                         Describe(action, setting_.layout.part.graph));
  switch (action.kind) {
    case Action::kAllGather:
      return Gather(action);
    case Action::kFree:
      return parameters_.Free(action.bucket);
    case Action::kForward:
      return Forward(action);
    case Action::kBackward:
      return Backward(action);
    case Action::kReduceScatter:
      return ReduceScatter(action);
    case Action::kSecondHop:
      return reducers_.at(action.bucket)->StartSecondHop();
    case Action::kAccumulate:
      return reducers_.at(action.bucket)->Accumulate(action.round, action.unit);
    case Action::kReduceAcrossGroups:
      return reducers_.at(action.bucket)->ReduceAcrossGroups();
    case Action::kAllGatherTotal:
      return reducers_.at(action.bucket)->AllGatherTotal();
    default:
      return Cross(action);
  }
}

std::vector<at::Tensor> Executor::ParametersOf(int unit) {
  std::vector<at::Tensor> wholes;
  for (const int parameter : flow_.units[unit].parameters) {
    parameters_.AwaitGather(parameters_.BucketOf(parameter));
    wholes.push_back(parameters_.Whole(parameter).requires_grad_(setting_.is_trained(parameter)));
  }
  return wholes;
}

TileGroup* Executor::GroupOf(int round) {
  const int first = round - round % width_;
  if (!groups_.contains(first)) groups_[first] = setting_.start_group(first, width_);
  TileGroup* group = groups_[first].get();
  return group != nullptr && std::cmp_less(round - first, group->size()) ? group : nullptr;
}

void Executor::Gather(const Action& action) {
  parameters_.StartGather(action.bucket);
  if (setting_.tracker != nullptr && action.round == 0)
    setting_.tracker->AddGathered(parameters_.GatheredBytes(action.bucket));
}

void Executor::Cross(const Action& action) {
  TileGroup* group = GroupOf(action.round);
  const size_t tile = action.round % width_;
  const std::vector<ValueId>& ids = action.faces_next_stage() ? outgoing_ : incoming_;
  if (group != nullptr && action.sends())
    leaving_ =
        action.faces_next_stage() ? group->TakeValues(tile, ids) : group->TakeGradients(tile, ids);
  if (action.joins_next) return;
  const bool receives = group != nullptr && !action.sends();
  StageLink& link =
      (action.faces_next_stage() ? setting_.links.later : setting_.links.earlier).value();
  const Values arrived = link.Exchange(std::exchange(leaving_, {}), receives ? ids.size() : 0);
  if (receives)
    action.faces_next_stage() ? group->PutGradients(tile, ids, arrived)
                              : group->PutValues(tile, ids, arrived);
}

void Executor::Forward(const Action& action) {
  const std::vector<at::Tensor> parameters = ParametersOf(action.unit);
  TileGroup* group = GroupOf(action.round);
  if (group == nullptr) return;
  if (setting_.tracker != nullptr) {
    int64_t bytes = 0;
    for (int bucket = 0; bucket < std::ssize(parameters_.buckets()); ++bucket) {
      if (std::ranges::binary_search(parameters_.buckets()[bucket].held, action.unit))
        bytes += parameters_.GatheredBytes(bucket);
    }
    setting_.tracker->set_cumulative(bytes);
  }
  group->Forward(action.unit, parameters);
  if (action.unit + 1 < std::ssize(flow_.units)) return;
  if (!setting_.weight_of) {
    groups_[action.round].reset();
    return;
  }
  if (group->is_stand_in()) {
    group->EndForward(0, /*weight=*/0);
    return;
  }
  for (size_t tile = 0; tile < group->size(); ++tile) {
    const int round = action.round + static_cast<int>(tile);
    if (const at::Tensor tally = group->TallyOf(tile); tally.defined())
      result_.tally = result_.tally.defined() ? result_.tally.add(tally) : tally;
    result_.losses[round] = group->EndForward(tile, setting_.weight_of(round));
  }
}

void Executor::Backward(const Action& action) {
  const std::vector<at::Tensor> parameters = ParametersOf(action.unit);
  TileGroup* group = GroupOf(action.round);
  if (group == nullptr) return;
  int round = action.round;
  for (std::vector<at::Tensor>& gradients : group->Backward(action.unit, parameters)) {
    std::map<int, at::Tensor>& unreduced = setting_.unreduced[{round, action.unit}];
    for (size_t i = 0; i < gradients.size(); ++i) {
      const int entry = flow_.units[action.unit].parameters[i];
      const State& state = setting_.layout.part.graph.state[entry];
      const at::Tensor gradient = std::exchange(gradients[i], {});
      if (!gradient.defined() || (group->is_stand_in() && !state.is_stack)) continue;
      AddTo(unreduced[entry],
            (state.is_stack ? BySubtree(state, gradient, round) : gradient).reshape(-1));
    }
    ++round;
  }
}

at::Tensor Executor::BySubtree(const State& stack, at::Tensor gradient, int round) const {
  const int64_t experts = stack.shape[0];
  gradient = gradient.reshape({-1, experts, stack.elements() / experts});
  const int tiles = setting_.layout.deal.tiles;
  const TileRange served = setting_.layout.TilesServedIn(round);
  if (gradient.size(0) > std::ssize(SubtreesOf(served, tiles))) {
    TreeSum<at::Tensor> sum(tiles);
    for (int i = 0; i < served.size(); ++i) sum.Add(served.begin + i, gradient[i]);
    std::vector<at::Tensor> sums;
    for (const auto& subtree : sum.subtrees()) sums.push_back(subtree.sum);
    gradient = at::stack(sums);
  }
  const int64_t padding = (stack.stored_elements() - stack.elements()) / experts;
  return padding == 0 ? gradient : at::constant_pad_nd(gradient, {0, padding});
}

void Executor::ReduceScatter(const Action& action) {
  std::unique_ptr<Reducer>& reducer = reducers_[action.bucket];
  if (!reducer) reducer = setting_.make_reducer(action.bucket);
  const Bucket& bucket = parameters_.buckets()[action.bucket];
  std::map<int, at::Tensor>& unreduced = setting_.unreduced[{action.round, action.unit}];
  const GradientSource source = [&](size_t subtree, int64_t begin, int64_t length) {
    return Flatten(bucket, unreduced, subtree, begin, length, parameters_.options(action.bucket));
  };
  const TileGroup* group = GroupOf(action.round);
  const bool has_gradient = group != nullptr && (bucket.is_stack || !group->is_stand_in());
  reducer->ReduceScatter(action.round, action.unit, has_gradient ? source : nullptr);
  for (const Bucket::Member& member : bucket.members) {
    if (unreduced.erase(member.parameter) > 0) result_.reached.insert(member.parameter);
  }
}

}  // namespace lockstep
