#include "worker/engine/passes/passes.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/passes/dead_nodes.h"
#include "worker/engine/passes/experts.h"
#include "worker/engine/passes/fuse.h"
#include "worker/engine/passes/input_bounds.h"
#include "worker/engine/passes/layouts.h"
#include "worker/engine/passes/trained_parameters.h"
#include "worker/engine/passes/units.h"
#include "worker/engine/passes/written_buffers.h"
#include "worker/engine/rows/mean_loss.h"
#include "worker/engine/rows/rewrite.h"

namespace lockstep {
namespace {

absl::Status CheckImportedLoss(const Graph& graph, const RecordedShapes& shapes) {
  const auto makes_loss = [&](const Node& node) {
    return std::ranges::count(node.results, graph.loss) > 0;
  };
  if (shapes.IsFloating(graph.loss) && std::ranges::any_of(graph.nodes, makes_loss) &&
      !DataOnlySlice(graph, graph.loss)) {
    return absl::OkStatus();
  }
  return BadInput(
      "its first output must be the loss, a float that is computed from the parameters");
}

// Makes an imported model's loss that of the whole batch, or else sets Model::cut_dependence.
absl::Status UseWholeBatch(Model& model, bool may_gather, bool ends_in_mean) {
  Graph& graph = model.graph;
  RecordedShapes& shapes = model.recorded_shapes;
  if (may_gather && HasFixedBatch(graph, shapes))
    return BadInput("loss.whole_batch needs it to be exported with a dynamic batch size");
  if (may_gather && ReadsDocuments(graph))
    return BadInput("loss.whole_batch does not work with Lockstep's causal attention");
  // In a graph that was traced for one row, nothing shows which dims hold rows.
  if (shapes.FixedSize(graph.inputs[0].value, 0) == 1) {
    if (!ends_in_mean) model.cut_dependence = "the loss is no plain mean over the samples";
    return absl::OkStatus();
  }
  const RowPlan plan = AnalyseRows(graph, shapes, may_gather);
  if (!plan.obstacle.empty()) {
    if (may_gather) return BadInput("loss.whole_batch: ", plan.obstacle, "; write to a clone");
    model.cut_dependence = plan.obstacle;
    return absl::OkStatus();
  }
  model.cut_dependence = plan.remark;
  if (may_gather && plan.whole.empty()) {
    model.warnings.emplace_back(
        "loss.whole_batch is not needed, as this loss has the whole batch's value without it");
  }
  if (RewriteForRows(plan, graph, shapes)) {
    // A cross-entropy that has become a sum has a fused form.
    Fuse(graph, shapes);
    RemoveDeadNodes(graph);
  }
  return absl::OkStatus();
}

absl::Status RunPassesInOrder(Model& model, const PassOptions& options) {
  Graph& graph = model.graph;
  RecordedShapes& shapes = model.recorded_shapes;
  RETURN_IF_ERROR(FindWrittenBuffers(graph));
  RemoveDeadNodes(graph);
  // A built-in loss says itself how it adds up over micro-batches.
  bool ends_in_mean = false;
  if (model.is_imported()) {
    RETURN_IF_ERROR(CheckImportedLoss(graph, shapes));
    RETURN_IF_ERROR(CheckTrainedParameters(model));
    ends_in_mean = !options.whole_batch && SplitMeanLoss(graph, shapes);
  }
  BoundInputs(graph, shapes);
  Fuse(graph, shapes);
  RemoveDeadNodes(graph);
  SettleLayouts(graph, shapes);
  if (graph.units.empty()) DivideIntoUnits(graph);
  FixRandomSites(graph);
  // An imported node's random site is its index at this point. So a new pass belongs below this
  // line, where it can change neither a unit nor a random number of any model.
  if (options.adapt) RETURN_IF_ERROR(options.adapt(model));
  if (model.is_imported()) RETURN_IF_ERROR(UseWholeBatch(model, options.whole_batch, ends_in_mean));
  if (model.transformers_class) {
    Fuse(graph, shapes, Fusions::kAll);
    RemoveDeadNodes(graph);
  }
  MarkStacks(graph);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunPasses(Model& model, const PassOptions& options) {
  if (!model.is_imported()) return RunPassesInOrder(model, options);
  // An archive is untrusted, and its nodes may have arguments of any kind.
  try {
    return RunPassesInOrder(model, options);
  } catch (const c10::Error& error) {
    return BadInput("it is damaged: ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    return BadInput("it is damaged: ", error.what());
  }
}

}  // namespace lockstep
