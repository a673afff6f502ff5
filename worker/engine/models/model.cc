#include "worker/engine/models/model.h"

#include "worker/engine/graph/shapes.h"

namespace lockstep {

Values Model::ShapesFor(const std::vector<at::Tensor>& inputs) const {
  Values values = recorded_shapes ? recorded_shapes(graph, inputs) : Values(graph.values);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) values[graph.inputs[i].value] = inputs[i];
  }
  for (const State& state : graph.state) values[state.value] = Meta(state.shape, state.dtype);
  for (const Node& node : graph.nodes) {
    if (!recorded_shapes) {
      InferShapes(node, values);
    } else if (BaseName(node) == "clone" || BaseName(node) == "dropout" ||
               BaseName(node) == "ones_like") {
      // The importer adds some of these.
      if (values[node.results.at(0)].isNone())
        values[node.results[0]] = values[node.arguments[0].value];
    }
    if (inputs.size() < graph.inputs.size() && node.results == std::vector{prediction}) break;
  }
  return values;
}

}  // namespace lockstep
