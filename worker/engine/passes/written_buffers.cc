#include "worker/engine/passes/written_buffers.h"

#include <set>

#include "common/status.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

absl::Status FindWrittenBuffers(Graph& graph) {
  const Aliases aliases(graph);
  std::set<ValueId> parameters;
  for (State& state : graph.state) {
    const std::vector<int>& writers = aliases.Writers(state.value);
    if (state.role == State::kParameter) parameters.insert(state.value);
    if (writers.empty()) continue;
    if (state.role == State::kParameter) {
      return BadInput(Describe(graph.nodes[writers[0]]), " writes to the parameter ", state.name,
                      "; write to a clone, or make it a buffer");
    }
    state.role = State::kWritten;
  }
  // A parameter shares its storage with the rest of its bucket.
  for (const Node& node : graph.nodes) {
    if (node.op.traits().strides != OperatorTraits::Strides::kAddressesStorage ||
        node.arguments[0].kind != Argument::kValue)
      continue;
    if (parameters.contains(aliases.Root(node.arguments[0].value))) {
      return BadInput(Describe(node), " addresses a parameter's storage; apply it to a clone");
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
