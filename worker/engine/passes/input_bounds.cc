#include "worker/engine/passes/input_bounds.h"

#include <algorithm>
#include <map>

#include "worker/engine/graph/flow.h"

namespace lockstep {

void BoundInputs(Graph& graph, const RecordedShapes& shapes) {
  // Maps each value that holds the elements of an integer input to that input.
  std::map<ValueId, Input*> origins;
  for (Input& input : graph.inputs) {
    if (!c10::isFloatingType(input.dtype)) origins[input.value] = &input;
  }
  const Aliases aliases(graph);
  const auto origin = [&](const Argument* argument) -> Input* {
    const bool is_input = argument != nullptr && origins.contains(argument->value);
    return is_input && aliases.Writers(argument->value).empty() ? origins[argument->value]
                                                                : nullptr;
  };
  for (const Node& node : graph.nodes) {
    if (node.op.traits().keeps_elements && !node.results.empty()) {
      if (Input* input = origin(node.arguments.data())) origins[node.results[0]] = input;
    }
    if (node.op.Is(OperatorTraits::Kind::kEmbedding)) {
      const auto table = std::ranges::find(graph.state, node.arguments[0].value, &State::value);
      Input* input = origin(FindArgument(node, "indices"));
      if (input == nullptr || table == graph.state.end() || table->shape.empty()) continue;
      input->elements = {0, std::min(input->elements.most, table->shape[0] - 1)};
    }
    const Argument* ignored = FindArgument(node, "ignore_index");
    Input* input = origin(FindArgument(node, "target"));
    if (input == nullptr || ignored == nullptr || ignored->constant != kIgnoredLabel) continue;
    if (const int64_t classes = shapes.FixedSize(node.arguments[0].value, 1); classes > 0) {
      input->elements = {0, std::min(input->elements.most, classes - 1)};
      input->is_label = true;
    }
  }
}

}  // namespace lockstep
