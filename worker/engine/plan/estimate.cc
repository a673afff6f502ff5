#include "worker/engine/plan/estimate.h"

#include <map>
#include <tuple>

#include "common/spec/run_spec.h"
#include "worker/engine/execute/pass_runner.h"
#include "worker/engine/partition/stages.h"
#include "worker/engine/plan/price.h"
#include "worker/engine/schedule/pipeline.h"

namespace lockstep {
namespace {

class Planner {
 public:
  explicit Planner(const Task& task) : task_(task) {}

  // Ranks at the same coordinates of the tensor and the spatial axis share their costs.
  const TileCosts& CostsOf(PerAxis<int> coordinates, int tile, int expert = 0) {
    const int64_t rows = task_.RowsOf(tile, task_.spec.batch_size());
    if (const auto known = costs_.find({coordinates, rows, expert}); known != costs_.end())
      return known->second;
    return costs_
        .try_emplace({coordinates, rows, expert}, task_,
                     task_.PartAt(coordinates, ShapesOf(rows), expert).value())
        .first->second;
  }

  // The members of a reduction group differ only in the sizes of their micro-batches, of which
  // there are two. So a group needs at most three walks through its schedule.
  const v1::RankPlan& PriceOf(const Stage& stage, int rank, PerAxis<int> coordinates) {
    const std::vector<int> tiles = task_.deal.TilesOf(rank);
    int64_t rows = 0;
    for (const int tile : tiles) rows += task_.RowsOf(tile, task_.spec.batch_size());
    const int expert = FirstWithAsManyExperts(rank % task_.deal.expert);
    const auto [known, is_new] =
        prices_.try_emplace({stage.index(), coordinates, task_.deal.ReductionGroupOf(rank),
                             tiles.size(), rows, expert});
    if (is_new) {
      known->second = Price(task_, stage, rank, subtrees_, [&](int tile) -> const TileCosts& {
        return CostsOf(coordinates, tile, expert);
      });
    }
    return known->second;
  }

  // The pipeline's bubble fraction, for the first reduction group, which has the most rounds.
  double Idle() {
    std::vector<std::vector<Action>> stages;
    for (int stage = 0; stage < task_.spec.mesh().pipeline(); ++stage) {
      stages.push_back(Schedule(CostsOf({}, 0).buckets, {task_.stages, stage}, task_.deal, 0,
                                Pass::kForwardAndBackward, CostsOf({}, 0).schedule_options));
    }
    const std::optional<double> idle =
        BubbleFraction(stages, UnitCosts(task_.model.graph, ShapesOf(task_.FirstRow(1))));
    TORCH_CHECK(idle, "the stages' schedules would wait for one another for ever");
    return *idle;
  }

 private:
  // Returns the first coordinate of the expert axis that holds as many experts of every layer.
  int FirstWithAsManyExperts(int coordinate) const {
    int64_t first = 0;
    for (const ExpertLayer& layer : task_.model.graph.expert_layers) {
      const int64_t with_more = layer.experts % task_.deal.expert;
      if (coordinate >= with_more) first = std::max(first, with_more);
    }
    return static_cast<int>(first);
  }

  const Values& ShapesOf(int64_t rows) {
    if (!shapes_.contains(rows)) shapes_[rows] = task_.model.ShapesFor(task_.samples.Shapes(rows));
    return shapes_[rows];
  }

  const Task& task_;
  const int64_t subtrees_ = SubtreesOfAllGroups(task_.deal);
  std::map<std::tuple<int, PerAxis<int>, int, size_t, int64_t, int>, v1::RankPlan> prices_;
  std::map<int64_t, Values> shapes_;
  std::map<std::tuple<PerAxis<int>, int64_t, int>, TileCosts> costs_;
};

}  // namespace

v1::RunPlan Estimate(const Task& task) {
  const Graph& graph = task.model.graph;
  v1::RunPlan plan;
  *plan.mutable_spec() = task.spec;
  plan.set_why_not_portable(task.why_not_portable);
  plan.set_samples(task.samples.size());
  for (const v1::SourcePlan& source : task.samples.sources()) *plan.add_sources() = source;
  plan.set_checkpoint_bytes(task.CheckpointBytes());
  for (const State& state : graph.state) {
    if (state.role != State::kParameter) continue;
    plan.set_parameters(plan.parameters() + state.elements());
    if (state.requires_grad)
      plan.set_trainable_parameters(plan.trainable_parameters() + state.elements());
  }
  for (const Unit& unit : graph.units) plan.add_units(unit.name);
  plan.mutable_stages()->Assign(task.stages.begin(), task.stages.end() - 1);
  const Part part = task.PartAt({}, task.shapes).value();
  plan.mutable_fallbacks()->Assign(part.fallbacks.begin(), part.fallbacks.end());

  plan.set_couples_tiles(CouplesTiles(part.graph));
  plan.set_expert_layers(static_cast<int>(graph.expert_layers.size()));
  plan.set_counts_loads_first(CountsLoadsFirst(graph, task.deal));
  Planner planner(task);
  plan.set_idle_share(planner.Idle());
  const v1::MeshShape& mesh = task.spec.mesh();
  for (int index = 0; index < mesh.pipeline() * task.deal.ranks(); ++index) {
    const Stage stage(task.stages, index / task.deal.ranks());
    for (int cell = 0; cell < mesh.tensor() * SampleRanks(mesh); ++cell) {
      const PerAxis<int> coordinates = {cell / SampleRanks(mesh), cell % SampleRanks(mesh)};
      *plan.add_ranks() = planner.PriceOf(stage, index % task.deal.ranks(), coordinates);
    }
  }
  return plan;
}

}  // namespace lockstep
