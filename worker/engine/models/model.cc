#include "worker/engine/models/model.h"

#include "worker/engine/graph/shapes.h"

namespace lockstep {

Values Model::ShapesFor(const std::vector<at::Tensor>& inputs) const {
  Values values = is_imported() ? recorded_shapes.ScaledTo(graph, inputs) : Values(graph.values);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) values[graph.inputs[i].value] = inputs[i];
  }
  for (const State& state : graph.state) values[state.value] = Meta(state.shape, state.dtype);
  const NamedOutput* last =
      inputs.size() < graph.inputs.size() ? graph.FindOutput(kPredictionOutput) : nullptr;
  for (const Node& node : graph.nodes) {
    if (!is_imported()) {
      InferShapes(node, values);
    } else if (node.op.traits().keeps_shape && !node.results.empty() &&
               node.arguments[0].kind == Argument::kValue && values[node.results[0]].isNone()) {
      // The file has no record of the values that the importer and the passes have added.
      values[node.results[0]] = values[node.arguments[0].value];
    }
    if (last != nullptr && node.results == std::vector{last->value}) break;
  }
  return values;
}

}  // namespace lockstep
