#include "worker/engine/plan/shapes.h"

#include <ATen/ops/empty.h>

#include <set>

namespace lockstep {
namespace {

at::Tensor Meta(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty(shape, at::TensorOptions(dtype).device(at::kMeta));
}

// LibTorch alone has no meta kernels for some operators of the built-in models.
void Infer(const Graph& graph, int index, Values& values) {
  static const std::set<std::string_view> kKeepShape = {"aten::layer_norm",    "lockstep::rms_norm",
                                                        "lockstep::rotate",    "aten::relu",
                                                        "lockstep::attention", "lockstep::dropout"};
  const Node& node = graph.nodes[index];
  const std::string& name = node.op.schema().name();
  const auto argument = [&](int i) { return values[node.arguments[i].value].toTensor(); };
  if (kKeepShape.contains(name)) {
    values[node.results[0]] = argument(0);
  } else if (name == "aten::embedding") {
    std::vector<int64_t> shape = argument(1).sizes().vec();
    shape.push_back(argument(0).size(1));
    values[node.results[0]] = Meta(shape, argument(0).scalar_type());
  } else if (name == "aten::cross_entropy_loss") {
    values[node.results[0]] = Meta({}, argument(0).scalar_type());
  } else if (name != "lockstep::causal_mask") {
    RunNode(graph, index, {.device = at::kMeta, .training = false}, values);
  }
}

}  // namespace

Values InferShapes(const Model& model, const std::vector<at::Tensor>& inputs) {
  const Graph& graph = model.graph;
  Values values =
      model.recorded_shapes ? model.recorded_shapes(graph, inputs) : Values(graph.values);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) values[graph.inputs[i].value] = inputs[i];
  }
  for (const State& state : graph.state) values[state.value] = Meta(state.shape, state.dtype);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (!model.recorded_shapes) {
      Infer(graph, index, values);
    } else if (node.op.schema().name() == "aten::clone" && values[node.results[0]].isNone()) {
      values[node.results[0]] = values[node.arguments[0].value];
    }
  }
  return values;
}

}  // namespace lockstep
