#include "worker/engine/graph/gpu_limits.h"

#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

bool MakesHostWait(const Node& node, const Values& shapes) {
  if (const auto condition = node.op.traits().cuda.makes_host_wait) return condition(node, shapes);
  return node.op.hasTag(at::Tag::data_dependent_output) ||
         node.op.hasTag(at::Tag::dynamic_output_shape);
}

}  // namespace

std::string WhyNotOnGpu(const Graph& graph) {
  GradientReach gradients(graph);
  for (const Node& node : graph.nodes) {
    const OperatorTraits::OnCuda& cuda = node.op.traits().cuda;
    if (cuda.forward_varies != nullptr && cuda.forward_varies(node, {})) return Describe(node);
    if (gradients.Visit(node, {}) && cuda.backward_varies != nullptr &&
        cuda.backward_varies(node, {}))
      return "the gradient of " + Describe(node);
  }
  return "";
}

std::string WhyNoCudaGraph(const Graph& graph, const Values& shapes) {
  GradientReach gradients(graph);
  for (const Node& node : graph.nodes) {
    if (DrawsInTraining(node)) return Describe(node) + " draws new random numbers in each step";
    if (std::ranges::count(node.arguments, Argument::kStep, &Argument::kind) > 0)
      return Describe(node) + " depends on the step's number";
    if (MakesHostWait(node, shapes)) return Describe(node) + " makes the host wait for the device";
    if (gradients.Visit(node, shapes) && node.op.traits().cuda.backward_makes_host_wait)
      return "the gradient of " + Describe(node) + " makes the host wait for the device";
  }
  return "";
}

}  // namespace lockstep
