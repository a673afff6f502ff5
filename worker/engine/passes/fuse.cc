#include "worker/engine/passes/fuse.h"

#include <ATen/core/Reduction.h>

#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {
namespace {

bool IsNumber(const Argument* argument, double number) {
  return argument->constant.isScalar() && argument->constant.toScalar().equal(number);
}

class Fuser {
 public:
  Fuser(Graph& graph, const RecordedShapes& shapes)
      : graph_(graph),
        shapes_(shapes),
        makers_(graph.values),
        is_written_(OverwrittenValues(graph)) {
    for (const Node& node : graph.nodes) {
      for (const ValueId result : node.results) makers_[result] = &node;
    }
  }

  void Run() {
    for (Node& node : graph_.nodes) {
      if (!node.records_gradient || node.results.size() != 1 || !IsWide(node.results[0])) continue;
      const std::string& name = node.op.schema().name();
      if (name == "aten::cross_entropy_loss") FuseLoss(node);
      if (name == "aten::rms_norm" && ScalesLastDim(node.arguments[0], node.arguments[2]))
        FuseNorm(node, node.arguments[0], node.arguments[2], node.arguments[3]);
      if (name == "aten::mul" && !FuseProduct(node, 0, 1)) FuseProduct(node, 1, 0);
    }
  }

 private:
  // A graph's own 16-bit floats keep the rounding that their author chose.
  bool IsWide(ValueId value) const {
    return shapes_.TypeOf(value) == at::kFloat || shapes_.TypeOf(value) == at::kDouble;
  }

  // Returns the node that makes a value if it calls this operator, changes no dtype, and would give
  // the same result if it ran later. Otherwise returns null.
  const Node* Maker(const Argument& of, std::string_view name) const {
    const Node* node = of.kind == Argument::kValue ? makers_[of.value] : nullptr;
    if (node == nullptr || node->op.schema().name() != name || !node->records_gradient ||
        is_written_[of.value])
      return nullptr;
    const auto stays = [&](ValueId read) {
      return !is_written_[read] && shapes_.TypeOf(read) == shapes_.TypeOf(of.value);
    };
    return std::ranges::all_of(ValuesOf(*node), stays) ? node : nullptr;
  }

  // Looks through casts that change nothing.
  Argument Uncast(Argument value) const {
    while (const Node* cast = Maker(value, "aten::to")) value = cast->arguments[0];
    return value;
  }

  // Whether `weight` is a tensor of the model that scales exactly the last dim of `x`.
  bool ScalesLastDim(const Argument& x, const Argument& weight) const {
    const auto state = std::ranges::find(graph_.state, weight.value, &State::value);
    const int64_t width = shapes_.FixedSize(x.value, shapes_.DimsOf(x.value) - 1);
    return state != graph_.state.end() && width > 0 && state->shape == std::vector{width} &&
           state->dtype == shapes_.TypeOf(x.value);
  }

  static bool FuseNorm(Node& node, const Argument& x, const Argument& weight,
                       const Argument& epsilon) {
    if (!epsilon.constant.isDouble()) return false;
    ReplaceCall(node, "lockstep::rms_norm", {x, weight, epsilon});
    return true;
  }

  // Matches silu(gate) × up, or (x × rsqrt(mean(x²) + epsilon)) × weight.
  bool FuseProduct(Node& node, int first, int second) const {
    const Argument other = node.arguments[second];
    if (const Node* gate = Maker(node.arguments[first], "aten::silu");
        gate != nullptr && IsWide(other.value)) {
      ReplaceCall(node, "lockstep::swiglu", {gate->arguments[0], other});
      return true;
    }

    const Node* normed = Maker(Uncast(node.arguments[first]), "aten::mul");
    const Node* root = normed == nullptr ? nullptr : Maker(normed->arguments[1], "aten::rsqrt");
    const Node* sum = root == nullptr ? nullptr : Maker(root->arguments[0], "aten::add");
    const Node* mean = sum == nullptr ? nullptr : Maker(sum->arguments[0], "aten::mean");
    const Node* square = mean == nullptr ? nullptr : Maker(mean->arguments[0], "aten::pow");
    if (square == nullptr || mean->op.schema().overload_name() != "dim") return false;
    const Argument x = Uncast(normed->arguments[0]);
    const auto dims = ConstantInts(FindArgument(*mean, "dim"));
    return Uncast(square->arguments[0]).value == x.value && IsNumber(&square->arguments[1], 2) &&
           (dims == std::vector<int64_t>{-1} || dims == std::vector{shapes_.DimsOf(x.value) - 1}) &&
           FindArgument(*mean, "keepdim")->constant == true &&
           IsNumber(FindArgument(*sum, "alpha"), 1) && ScalesLastDim(x, other) &&
           FuseNorm(node, x, other, sum->arguments[1]);
  }

  void FuseLoss(Node& node) const {
    const ValueId targets = node.arguments[1].value;
    if (shapes_.DimsOf(node.arguments[0].value) == 2 && shapes_.TypeOf(targets) == at::kLong &&
        FindArgument(node, "weight")->kind == Argument::kConstant &&
        IsNumber(FindArgument(node, "reduction"), at::Reduction::Sum) &&
        IsNumber(FindArgument(node, "label_smoothing"), 0))
      ReplaceCall(node, "lockstep::cross_entropy_loss", node.arguments);
  }

  Graph& graph_;
  const RecordedShapes& shapes_;
  std::vector<const Node*> makers_;
  std::vector<bool> is_written_;
};

}  // namespace

void Fuse(Graph& graph, const RecordedShapes& shapes) { Fuser(graph, shapes).Run(); }

}  // namespace lockstep
