#include "worker/engine/partition/stages.h"

#include <map>

#include "common/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/ops/shapes.h"
#include "worker/engine/schedule/pipeline.h"

namespace lockstep {
namespace {

double CostOf(const Node& node, const Values& shapes) {
  // An operator that is bound by memory does about this many multiply-adds' worth for each element.
  constexpr double kElementCost = 8;
  if (node.is_eval_only || node.results.empty() || !shapes[node.results[0]].isTensor() ||
      node.arguments.empty() || node.op.schema().arguments()[0].alias_info() != nullptr) {
    return 0;
  }
  const auto outputs = static_cast<double>(shapes[node.results[0]].toTensor().numel());
  const auto multiply_adds = node.op.traits().multiply_adds;
  const int64_t depth = multiply_adds == nullptr ? 0 : multiply_adds(node, shapes);
  // An embedding reads only the rows of its table that it returns.
  const double inputs =
      node.op.Is(OperatorTraits::Kind::kEmbedding)
          ? 0
          : static_cast<double>(c10::multiply_integers(SizesOfArgument(node, 0, shapes)));
  return outputs * static_cast<double>(depth) + kElementCost * std::max(inputs, outputs);
}

// For each unit, says whether a stage may begin there. All uses of an input or a buffer that nodes
// write must lie within one stage.
std::vector<bool> OpenBoundaries(const Graph& graph) {
  const Aliases aliases(graph);
  std::vector<bool> open(graph.units.size(), true);
  std::map<ValueId, size_t> first_units;
  for (size_t unit = 0; unit < graph.units.size(); ++unit) {
    for (int node = graph.units[unit].begin; node < graph.units[unit].end; ++node) {
      for (const ValueId value : ValuesOf(graph.nodes[node])) {
        if (aliases.Writers(value).empty()) continue;
        const ValueId root = aliases.Root(value);
        if (std::ranges::count(graph.inputs, root, &Input::value) +
                std::ranges::count(graph.state, root, &State::value) ==
            0)
          continue;
        for (size_t boundary = first_units.try_emplace(root, unit).first->second + 1;
             boundary <= unit; ++boundary)
          open[boundary] = false;
      }
    }
  }
  return open;
}

}  // namespace

std::vector<double> UnitCosts(const Graph& graph, const Values& shapes) {
  std::vector<double> costs;
  for (const Unit& unit : graph.units) {
    double& cost = costs.emplace_back(0);
    for (int node = unit.begin; node < unit.end; ++node) cost += CostOf(graph.nodes[node], shapes);
  }
  return costs;
}

absl::StatusOr<std::vector<int>> CutIntoStages(const Graph& graph, const Values& shapes,
                                               int stages) {
  const std::vector<bool> open = OpenBoundaries(graph);
  if (auto boundaries = BalanceStages(UnitCosts(graph, shapes), open, stages))
    return *std::move(boundaries);
  return BadInput(
      "mesh.pipeline is ", stages, ", but each stage needs a unit, such as a transformer block",
      graph.differentiates ? ", and a gradient in the loss makes the model one unit" : "",
      "; use 1 to ", MostStages(graph));
}

int MostStages(const Graph& graph) {
  return static_cast<int>(std::ranges::count(OpenBoundaries(graph), true));
}

}  // namespace lockstep
