#include "worker/engine/passes/dead_nodes.h"

#include <algorithm>

#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

void RemoveDeadNodes(Graph& graph) {
  std::vector<ValueId> wanted = CountedValues(graph);
  wanted.push_back(graph.loss);
  if (graph.tally) wanted.push_back(*graph.tally);
  for (const NamedOutput& output : graph.outputs) wanted.push_back(output.value);
  for (const State& state : graph.state) wanted.push_back(state.value);
  std::vector<bool> is_live;
  for (const Node& node : graph.nodes) {
    is_live.push_back(node.op.Is(OperatorTraits::Kind::kAssertion));
    if (is_live.back()) std::ranges::copy(ValuesOf(node), std::back_inserter(wanted));
  }
  for (const int index : Slice(graph, wanted)) is_live[index] = true;
  GraphEditor(graph).RemoveIf([&](int index) { return !is_live[index]; });
}

}  // namespace lockstep
