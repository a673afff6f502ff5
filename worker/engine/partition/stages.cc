#include "worker/engine/partition/stages.h"

#include <map>

#include "common/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/schedule/pipeline.h"

namespace lockstep {
namespace {

double CostOf(const Node& node, const Values& shapes) {
  // An operator that is bound by memory does about this many multiply-adds' worth for each element.
  constexpr double kElementCost = 8;
  const auto shape = [&](size_t argument) {
    const ValueId value = argument < node.arguments.size() ? node.arguments[argument].value : -1;
    return value >= 0 && shapes[value].isTensor() ? shapes[value].toTensor().sizes()
                                                  : at::IntArrayRef();
  };
  if (node.results.empty() || !shapes[node.results[0]].isTensor() || node.arguments.empty() ||
      node.op.schema().arguments()[0].alias_info() != nullptr) {
    return 0;
  }
  const auto outputs = static_cast<double>(shapes[node.results[0]].toTensor().numel());
  const std::string_view name = BaseName(node);
  int64_t depth = 0;
  if ((name == "linear" || name.starts_with("conv")) && !shape(1).empty())
    depth = c10::multiply_integers(shape(1).slice(1));
  if ((name == "matmul" || name == "mm" || name == "bmm") && !shape(0).empty())
    depth = shape(0).back();
  if (name == "addmm" && !shape(1).empty()) depth = shape(1).back();
  if (name == "attention" && shape(1).size() > 1) depth = 2 * shape(1).end()[-2];
  const double inputs =
      name == "embedding" ? 0 : static_cast<double>(c10::multiply_integers(shape(0)));
  return outputs * static_cast<double>(depth) + kElementCost * std::max(inputs, outputs);
}

// An input or a buffer that nodes write must stay within one stage.
std::vector<bool> OpenBorders(const Graph& graph) {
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
        for (size_t border = first_units.try_emplace(root, unit).first->second + 1; border <= unit;
             ++border)
          open[border] = false;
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
  const std::vector<bool> open = OpenBorders(graph);
  if (auto borders = BalanceStages(UnitCosts(graph, shapes), open, stages))
    return *std::move(borders);
  return BadInput(
      "mesh.pipeline is ", stages, ", but a stage needs a unit of its own",
      graph.differentiates ? ", and a gradient in the loss makes the model one unit" : "",
      "; use 1 to ", MostStages(graph));
}

int MostStages(const Graph& graph) {
  return static_cast<int>(std::ranges::count(OpenBorders(graph), true));
}

}  // namespace lockstep
