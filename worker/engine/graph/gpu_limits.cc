#include "worker/engine/graph/gpu_limits.h"

#include <set>

namespace lockstep {
namespace {

using Names = std::set<std::string_view>;

bool IsValue(const Argument* argument) {
  return argument != nullptr && argument->kind == Argument::kValue;
}

// kernels/deterministic.h replaces the kernels of the operators that ordinary models use.
bool ForwardVaries(const Node& node) {
  static const Names kAlways = {"histc", "index_reduce", "max_unpool2d", "max_unpool3d", "put"};
  const std::string_view name = BaseName(node);
  if (name == "bincount") return IsValue(FindArgument(node, "weights"));
  if (name == "median" || name == "nanmedian") return FindArgument(node, "dim") != nullptr;
  if (name == "scatter_reduce") return FindArgument(node, "reduce")->constant == "prod";
  return kAlways.contains(name);
}

bool BackwardVaries(const Node& node) {
  static const Names kAlways = {"_ctc_loss",       "ctc_loss",        "grid_sampler",
                                "grid_sampler_2d", "grid_sampler_3d", "take"};
  constexpr int64_t kMaxMode = 2;
  if (BaseName(node).ends_with("embedding_bag"))
    return FindArgument(node, "mode")->constant == kMaxMode;
  return kAlways.contains(BaseName(node));
}

bool HasMask(const Argument& indices, const Values& shapes) {
  return std::ranges::any_of(ValuesOf(indices), [&](ValueId index) {
    const auto dtype =
        shapes[index].isTensor() ? shapes[index].toTensor().scalar_type() : at::kLong;
    return dtype == at::kBool || dtype == at::kByte;
  });
}

bool MakesHostWait(const Node& node, const Values& shapes) {
  // LibTorch's tags miss these composite operators.
  static const Names kUntagged = {"combinations", "corrcoef",   "cov",
                                  "ctc_loss",     "is_nonzero", "isin",
                                  "item",         "matrix_exp", "nonzero_numpy"};
  // The rest of linalg checks its own results on the host.
  static const Names kPlainAlgebra = {"linalg_cross",       "linalg_diagonal",   "linalg_matmul",
                                      "linalg_matrix_norm", "linalg_multi_dot",  "linalg_norm",
                                      "linalg_vecdot",      "linalg_vector_norm"};
  const std::string_view name = BaseName(node);
  if (name.starts_with("linalg_")) return !kPlainAlgebra.contains(name);
  if (name == "narrow" || name == "linspace" || name == "logspace")
    return node.op.schema().overload_name().find("Tensor") != std::string::npos;
  if (name == "index" || name == "index_put")
    return HasMask(*FindArgument(node, "indices"), shapes);
  if (name == "masked_fill" || name == "index_fill") {
    const Argument* value = FindArgument(node, "value");
    return IsValue(value) && shapes[value->value].isTensor();
  }
  if (name == "repeat_interleave")
    return node.op.schema().overload_name().ends_with("Tensor") &&
           FindArgument(node, "output_size")->constant.isNone() &&
           !IsValue(FindArgument(node, "output_size"));
  if (name == "one_hot") return FindArgument(node, "num_classes")->constant == int64_t{-1};
  return kUntagged.contains(name) || (name == "where" && node.arguments.size() == 1) ||
         node.op.hasTag(at::Tag::data_dependent_output) ||
         node.op.hasTag(at::Tag::dynamic_output_shape);
}

bool BackwardMakesHostWait(const Node& node) {
  static const Names kAlways = {"cumprod", "masked_scatter", "prod", "trace"};
  return kAlways.contains(BaseName(node));
}

// For each node, whether a gradient may pass through it.
std::vector<bool> HaveBackward(const Graph& graph) {
  std::vector<bool> has_gradient(graph.values);
  for (const State& state : graph.state)
    has_gradient[state.value] = state.role == State::kParameter && state.requires_grad;
  std::vector<bool> nodes;
  for (const Node& node : graph.nodes) {
    const std::string_view name = BaseName(node);
    nodes.push_back(name == "watch" ||
                    (node.records_gradient && std::ranges::any_of(ValuesOf(node), [&](ValueId id) {
                       return has_gradient[id];
                     })));
    for (const ValueId result : node.results)
      has_gradient[result] = nodes.back() && name != "detach" && name != "sym_size";
  }
  return nodes;
}

}  // namespace

std::string WhyNotOnGpu(const Graph& graph) {
  const std::vector<bool> has_backward = HaveBackward(graph);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (ForwardVaries(node)) return Describe(node);
    if (has_backward[i] && BackwardVaries(node)) return "the gradient of " + Describe(node);
  }
  return "";
}

std::string WhyNoReplay(const Graph& graph, const Values& shapes) {
  const std::vector<bool> has_backward = HaveBackward(graph);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (DrawsInTraining(node)) return Describe(node) + " draws new random numbers in each step";
    if (std::ranges::count(node.arguments, Argument::kStep, &Argument::kind) > 0)
      return Describe(node) + " depends on the step's number";
    if (MakesHostWait(node, shapes)) return Describe(node) + " makes the host wait for the device";
    if (has_backward[i] && BackwardMakesHostWait(node))
      return "the gradient of " + Describe(node) + " makes the host wait for the device";
  }
  return "";
}

}  // namespace lockstep
