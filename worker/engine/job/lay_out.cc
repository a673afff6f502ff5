#include "worker/engine/job/lay_out.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "worker/engine/partition/stages.h"
#include "worker/engine/passes/experts.h"

namespace lockstep {
namespace {

void WarnOfContextCosts(const Part& part, Task& task) {
  std::vector<std::string>& warnings = task.model.warnings;
  const int slices = task.cut.slices[kSpatialCut];
  if (part.uneven_heads > 0) {
    warnings.push_back(absl::StrCat("cut.context ", slices, " does not divide the ",
                                    part.uneven_heads,
                                    " heads that its slices share out, so some have more of "
                                    "attention's work than others"));
  }
}

// An error names the axis along which the model cannot be cut so, and the sizes that would work.
absl::Status CheckCut(Task& task) {
  constexpr int kMostTried = 64;
  ModelCut cut = task.cut;
  cut.slices = {1, 1};
  cut.sync_group.reset();
  const auto attempt = [&] {
    return Partition(task.model, task.shapes, cut, {TileRange{0, 1}, TileRange{0, 1}});
  };
  for (const auto& [axis, name] :
       {std::pair{kTensorCut, "tensor"}, {kSpatialCut, cut.is_of_tokens ? "context" : "spatial"}}) {
    int& slices = cut.slices[axis];
    const int wanted = slices = task.cut.slices[axis];
    if (wanted == 1) continue;
    const absl::StatusOr<Part> part = attempt();
    if (part.ok() && part->cuts_tokens) WarnOfContextCosts(*part, task);
    if (part.ok()) continue;
    std::vector<int> working = {1};
    for (slices = 2; slices <= kMostTried; ++slices) {
      if (attempt().ok()) working.push_back(slices);
    }
    return BadInput("cut.", name, " ", wanted, " ", part.status().message(), "; for cut.", name,
                    " and mesh.", name, ", these sizes work: ", absl::StrJoin(working, ", "));
  }
  return absl::OkStatus();
}

absl::Status CheckExpertAxis(Task& task) {
  const Graph& graph = task.model.graph;
  const auto counts_loads = [](const Node& node) {
    return node.op.Is(OperatorTraits::Kind::kBatchLoads);
  };
  if (std::ranges::count_if(graph.nodes, counts_loads) > 1)
    return BadInput("the model has several balancing losses, and Lockstep supports one");
  const int ranks = task.deal.expert;
  if (ranks == 1) return absl::OkStatus();
  const int most = MostExpertRanks(graph);
  if (most == 1 || task.cut.sync_group) {
    return BadInput("mesh.expert is ", ranks, ", but ",
                    most == 1
                        ? "the model has no experts that Lockstep can divide, which are those of "
                          "the classes that use Transformers' interface for experts"
                        : "it does not work with batch_norm.sync",
                    "; use 1, and give the ranks to mesh.shard");
  }
  if (ranks > most) {
    return BadInput("mesh.expert is ", ranks, ", but each rank needs one of a layer's ", most,
                    " experts; use 1 to ", most);
  }
  if (task.spec.sharding() == v1::JobSpec::OPTIMIZER) {
    task.model.warnings.emplace_back(
        "with mesh.expert, `sharding: optimizer` shards the gradients too, which changes no bit");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LayOut(Task& task) {
  const v1::JobSpec& spec = task.spec;
  const Graph& graph = task.model.graph;
  const int context = ContextSlices(spec.cut());
  task.cut = {.slices = {spec.cut().tensor(), spec.cut().spatial() * context},
              .spatial_dim = spec.cut().spatial_dim(),
              .is_of_tokens = context > 1};
  if (spec.batch_norm().sync()) task.cut.sync_group = spec.batch_norm().group_size();
  RETURN_IF_ERROR(CheckExpertAxis(task));
  task.stages = {0, static_cast<int>(graph.units.size())};
  if (task.cut.slices == PerAxis<int>{1, 1} && spec.mesh().pipeline() == 1 &&
      spec.model().layers().empty() && !spec.model().has_regnet() && !task.cut.sync_group)
    return absl::OkStatus();
  // With one row, a dim that holds the batch could not be told from one that does not.
  const Bounds rows = graph.inputs[0].shape[0];
  const Batch batch = task.samples.Shapes(
      std::clamp<int64_t>(task.FirstRow(1), std::min<int64_t>(2, rows.most), rows.most));
  task.shapes = task.model.ShapesFor(batch);
  if (task.validation) {
    const Batch held_out = task.validation->Shapes(batch[0].size(0));
    task.model.ShapesFor(held_out);
    if (spec.cut().spatial() > 1 && held_out[0].sizes() != batch[0].sizes()) {
      return BadInput(
          "validation.data: with cut.spatial, its samples must have the shape of the training "
          "data's");
    }
    if (context > 1 && held_out[0].dim() == 2 && held_out[0].size(1) < context) {
      return BadInput("validation.data has rows of ", held_out[0].size(1),
                      " tokens, and each of the ", context, " slices of cut.context needs one");
    }
  }
  RETURN_IF_ERROR(CheckCut(task));
  ASSIGN_OR_RETURN(task.stages, CutIntoStages(graph, task.shapes, spec.mesh().pipeline()));
  return absl::OkStatus();
}

}  // namespace lockstep
