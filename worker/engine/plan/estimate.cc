#include "worker/engine/plan/estimate.h"

#include <map>

#include "worker/engine/plan/activations.h"
#include "worker/engine/schedule/schedule.h"
#include "worker/engine/train/optimizer.h"
#include "worker/engine/train/parameters.h"

namespace lockstep {
namespace {

int64_t BytesOf(const State& state) {
  return state.elements() * static_cast<int64_t>(c10::elementSize(state.dtype));
}

// Follows one rank through a step after the first, as the executor and the ordered reducer would.
class Pricer {
 public:
  Pricer(const Task& task, const std::vector<Bucket>& buckets, int rank)
      : task_(task), deal_(task.deal), buckets_(buckets), rank_(rank) {
    const std::vector<int> tiles = deal_.TilesOf(rank);
    now_.set_tiles(static_cast<int>(tiles.size()));
    int64_t parameters = 0;
    int64_t trained = 0;
    for (int bucket = 0; bucket < std::ssize(buckets); ++bucket) {
      parameters += Bytes(bucket) / (deal_.frees_parameters() ? deal_.shard : 1);
      if (buckets[bucket].trainable) trained += Bytes(bucket) / deal_.shard;
    }
    for (const State& state : task.model.graph.state) {
      if (state.role == State::kConstant) parameters += BytesOf(state);
      if (state.role == State::kWritten) parameters += BytesOf(state) * now_.tiles();
    }
    now_.set_parameter_bytes(parameters);
    now_.set_optimizer_bytes(trained * std::ssize(Optimizer::StateNames(task.spec.optimizer())));
    for (const int tile : tiles) {
      for (const at::Tensor& input :
           task.samples.Shapes(task.RowsOf(tile, task.spec.batch_size()))) {
        if (input.defined()) Activations(static_cast<int64_t>(input.nbytes()));
      }
    }
  }

  // `memory` is that of the round's tile, or null if there is none.
  void Take(const Action& action, const std::vector<UnitMemory>* memory) {
    const int64_t bytes = action.bucket < 0 ? 0 : Bytes(action.bucket);
    const int64_t part = bytes / deal_.team_size();
    switch (action.kind) {
      case Action::kGather:
        sent_ += bytes / deal_.shard * (deal_.shard - 1);
        if (deal_.frees_parameters()) now_.set_parameter_bytes(now_.parameter_bytes() + bytes);
        break;
      case Action::kFree:
        now_.set_parameter_bytes(now_.parameter_bytes() - bytes);
        break;
      case Action::kForward:
        if (memory != nullptr)
          Activations((*memory)[action.unit].kept, (*memory)[action.unit].forward_peak);
        break;
      case Action::kBackward:
        if (memory != nullptr)
          Activations(-(*memory)[action.unit].kept, (*memory)[action.unit].backward_peak);
        break;
      case Action::kScatter: {
        const int64_t outgoing = memory != nullptr ? deal_.team_size() - 1 : 0;
        sent_ += outgoing * part;
        // Autograd's own gradients live until they are packed.
        Keep(action.bucket, (outgoing + Arrivals(action.round).size()) * part,
             memory != nullptr ? bytes : 0);
        break;
      }
      case Action::kFold:
        Fold(action, memory != nullptr, part);
        break;
      case Action::kCombine:
        Combine(action.bucket);
        break;
      case Action::kSpread:
        sent_ += bytes / deal_.ranks() * (deal_.replicate - 1);
        Keep(action.bucket, bytes / deal_.shard - gradients_[action.bucket]);
        break;
    }
    Note(now_);
  }

  v1::RankPlan Result() {
    peak_.set_sent_bytes(sent_);
    return peak_;
  }

 private:
  int64_t Bytes(int bucket) const {
    const State& first = task_.model.graph.state[buckets_[bucket].members[0].parameter];
    return buckets_[bucket].elements * static_cast<int64_t>(c10::elementSize(first.dtype));
  }

  TileRange Arrivals(int round) const {
    const TileRange team = deal_.TilesOfTeam(deal_.TeamOf(rank_));
    const int first = team.begin + round * deal_.team_size();
    return {first, std::min(first + deal_.team_size(), team.end)};
  }

  void Fold(const Action& action, bool has_tile, int64_t part) {
    TreeSum<int>& sum = sums_.try_emplace({action.bucket, action.unit}, deal_.tiles).first->second;
    const TileRange tiles = Arrivals(action.round);
    const int64_t before =
        std::ssize(sum.subtrees()) + tiles.size() + (has_tile ? deal_.team_size() - 1 : 0);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) sum.Add(tile, 0);
    Keep(action.bucket, (std::ssize(sum.subtrees()) - before) * part);
  }

  void Combine(int bucket) {
    const int64_t chunks = Bytes(bucket) / deal_.ranks() * std::ssize(buckets_[bucket].units);
    for (int team = 0; team < deal_.teams(); ++team) {
      const int64_t subtrees = std::ssize(SubtreesOf(deal_.TilesOfTeam(team), deal_.tiles));
      if (team == deal_.TeamOf(rank_)) {
        sent_ += subtrees * chunks * (deal_.teams() - 1);
      } else {
        Keep(bucket, subtrees * chunks);
      }
    }
  }

  void Keep(int bucket, int64_t bytes, int64_t scratch = 0) {
    gradients_[bucket] += bytes;
    now_.set_gradient_bytes(now_.gradient_bytes() + bytes + scratch);
    Note(now_);
    now_.set_gradient_bytes(now_.gradient_bytes() - scratch);
  }

  void Activations(int64_t change, int64_t peak = 0) {
    now_.set_activation_bytes(now_.activation_bytes() + peak);
    Note(now_);
    now_.set_activation_bytes(now_.activation_bytes() - peak + change);
  }

  void Note(const v1::RankPlan& state) {
    const int64_t total = state.parameter_bytes() + state.gradient_bytes() +
                          state.optimizer_bytes() + state.activation_bytes();
    if (total <= peak_.peak_tensor_bytes()) return;
    peak_ = state;
    peak_.set_peak_tensor_bytes(total);
  }

  const Task& task_;
  Deal deal_;
  const std::vector<Bucket>& buckets_;
  int rank_;
  std::map<std::pair<int, int>, TreeSum<int>> sums_;
  std::map<int, int64_t> gradients_;  // Held for each bucket.
  int64_t sent_ = 0;
  v1::RankPlan now_;
  v1::RankPlan peak_;
};

}  // namespace

v1::RunPlan Estimate(const Task& task) {
  const Graph& graph = task.model.graph;
  v1::RunPlan plan;
  *plan.mutable_spec() = task.spec;
  plan.set_samples(task.samples.size());
  for (const State& state : graph.state) {
    if (state.role != State::kParameter) continue;
    plan.set_parameters(plan.parameters() + state.elements());
    if (state.requires_grad)
      plan.set_trainable_parameters(plan.trainable_parameters() + state.elements());
  }
  for (const Unit& unit : graph.units) plan.add_units(unit.name);

  const Flow flow(graph);
  const std::vector<Bucket> buckets = BucketsOf(graph, flow, task.deal.ranks());
  std::map<int64_t, std::vector<UnitMemory>> by_rows;
  const auto memory_of = [&](std::optional<int> tile) -> const std::vector<UnitMemory>* {
    if (!tile) return nullptr;
    const int64_t rows = task.RowsOf(*tile, task.spec.batch_size());
    if (!by_rows.contains(rows))
      by_rows[rows] = EstimateActivations(task.model, flow, task.samples.Shapes(rows));
    return &by_rows[rows];
  };
  for (int rank = 0; rank < task.deal.ranks(); ++rank) {
    Pricer pricer(task, buckets, rank);
    for (const Action& action :
         Schedule(buckets, plan.units_size(), task.deal, rank, Pass::kForwardAndBackward)) {
      pricer.Take(action, memory_of(task.deal.TileOf(rank, action.round)));
    }
    *plan.add_ranks() = pricer.Result();
  }
  return plan;
}

}  // namespace lockstep
