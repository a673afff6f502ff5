#include "worker/engine/graph/graph.h"

#include <algorithm>

namespace lockstep {

const NamedOutput* Graph::FindOutput(std::string_view name) const {
  const auto found = std::ranges::find(outputs, name, &NamedOutput::name);
  return found == outputs.end() ? nullptr : &*found;
}

bool CouplesTiles(const Node& node) { return node.op.Is(OperatorTraits::Kind::kGatherTiles); }

bool CouplesTiles(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return CouplesTiles(node); });
}

bool ReadsDocuments(const Graph& graph) {
  return std::ranges::any_of(
      graph.nodes, [](const Node& node) { return node.op.Is(OperatorTraits::Kind::kCausalMask); });
}

void FixRandomSites(Graph& graph) {
  const bool is_first_call = graph.random_sites == 0;
  if (is_first_call) graph.random_sites = std::ssize(graph.nodes);
  for (int64_t index = 0; index < std::ssize(graph.nodes); ++index) {
    for (Argument& argument : graph.nodes[index].arguments) {
      if (argument.kind == Argument::kRandomKey && argument.constant.isNone())
        argument.constant = std::vector{is_first_call ? index : graph.random_sites++};
    }
  }
}

int64_t RandomSiteOf(const Graph& graph, int index) {
  for (const Argument& argument : graph.nodes[index].arguments) {
    if (argument.kind == Argument::kRandomKey && !argument.constant.isNone())
      return argument.constant.toIntList()[0];
  }
  return index;
}

}  // namespace lockstep
