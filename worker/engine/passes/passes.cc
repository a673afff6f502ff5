#include "worker/engine/passes/passes.h"

#include <algorithm>

#include "common/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/passes/dead_nodes.h"
#include "worker/engine/passes/fuse.h"
#include "worker/engine/passes/input_bounds.h"
#include "worker/engine/passes/layouts.h"
#include "worker/engine/passes/mean_loss.h"
#include "worker/engine/passes/units.h"
#include "worker/engine/passes/written_buffers.h"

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

absl::Status RunPassesInOrder(Model& model) {
  Graph& graph = model.graph;
  RecordedShapes& shapes = model.recorded_shapes;
  RETURN_IF_ERROR(FindWrittenBuffers(graph));
  RemoveDeadNodes(graph);
  // A built-in loss says itself how it adds up over micro-batches.
  if (model.is_imported()) {
    RETURN_IF_ERROR(CheckImportedLoss(graph, shapes));
    model.loss_depends_on_cut = !SplitMeanLoss(graph, shapes);
  }
  BoundInputs(graph, shapes);
  Fuse(graph, shapes);
  RemoveDeadNodes(graph);
  SettleLayouts(graph, shapes);
  if (graph.units.empty()) DivideIntoUnits(graph);
  FixRandomSites(graph);
  // An imported node's random site is its index at this point. So a new pass belongs below this
  // line, where it can change neither a unit nor a random number of any model.
  return absl::OkStatus();
}

}  // namespace

absl::Status RunPasses(Model& model) {
  if (!model.is_imported()) return RunPassesInOrder(model);
  // An archive is untrusted, and its nodes may have arguments of any kind.
  try {
    return RunPassesInOrder(model);
  } catch (const c10::Error& error) {
    return BadInput("it is damaged: ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    return BadInput("it is damaged: ", error.what());
  }
}

}  // namespace lockstep
