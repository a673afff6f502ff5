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
  // LibTorch's tags miss composite operators, and the solvers that check their own result.
  static const Names kUntagged = {"is_nonzero", "item",         "linalg_cholesky", "linalg_eigh",
                                  "linalg_inv", "linalg_solve", "linalg_svd",      "nonzero_numpy"};
  const std::string_view name = BaseName(node);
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

}  // namespace

std::string WhyNotOnGpu(const Graph& graph) {
  std::vector<bool> has_gradient(graph.values);
  for (const State& state : graph.state)
    has_gradient[state.value] = state.role == State::kParameter && state.requires_grad;
  for (const Node& node : graph.nodes) {
    const bool has_backward =
        BaseName(node) == "watch" ||
        (node.records_gradient &&
         std::ranges::any_of(ValuesOf(node), [&](ValueId id) { return has_gradient[id]; }));
    for (const ValueId result : node.results)
      has_gradient[result] =
          has_backward && BaseName(node) != "detach" && BaseName(node) != "sym_size";
    if (ForwardVaries(node)) return Describe(node);
    if (has_backward && BackwardVaries(node)) return "the gradient of " + Describe(node);
  }
  return "";
}

std::string WhyNoReplay(const Graph& graph, const Values& shapes) {
  for (const Node& node : graph.nodes) {
    if (DrawsInTraining(node)) return Describe(node) + " draws new random numbers in each step";
    if (std::ranges::count(node.arguments, Argument::kStep, &Argument::kind) > 0)
      return Describe(node) + " depends on the step's number";
    if (MakesHostWait(node, shapes)) return Describe(node) + " makes the host wait for the device";
  }
  return "";
}

}  // namespace lockstep
