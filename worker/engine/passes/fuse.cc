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
  Fuser(Graph& graph, const RecordedShapes& shapes, Fusions fusions)
      : graph_(graph),
        shapes_(shapes),
        fuses_all_(fusions == Fusions::kAll),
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
      if (name == "aten::add" && fuses_all_) FuseRotation(node);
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

  // Whether `weight` scales exactly the last dim of `x`. With all fusions it may be computed, as
  // Gemma's 1 + w is, and otherwise it must be a tensor of the model.
  bool ScalesLastDim(const Argument& x, const Argument& weight) const {
    const auto state = std::ranges::find(graph_.state, weight.value, &State::value);
    const int64_t width = shapes_.FixedSize(x.value, shapes_.DimsOf(x.value) - 1);
    if (state == graph_.state.end() && fuses_all_ && width > 0) {
      return shapes_.DimsOf(weight.value) == 1 && shapes_.FixedSize(weight.value, 0) == width &&
             shapes_.TypeOf(weight.value) == shapes_.TypeOf(x.value);
    }
    return state != graph_.state.end() && width > 0 && state->shape == std::vector{width} &&
           state->dtype == shapes_.TypeOf(x.value);
  }

  static bool FuseNorm(Node& node, const Argument& x, const Argument& weight,
                       const Argument& epsilon) {
    if (!epsilon.constant.isDouble()) return false;
    ReplaceCall(node, "lockstep::rms_norm", {x, weight, epsilon});
    return true;
  }

  const Node* InverseRoot(const Argument& value) const {
    const Node* power = fuses_all_ ? Maker(value, "aten::pow") : nullptr;
    if (power != nullptr && IsNumber(&power->arguments[1], -0.5)) return power;
    return Maker(value, "aten::rsqrt");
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
    const Node* root = normed == nullptr ? nullptr : InverseRoot(normed->arguments[1]);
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

  bool IsLastDim(const Node& node) const {
    const std::optional<int64_t> dim = SettingAt(node, "dim", 0);
    return dim == -1 || dim == shapes_.DimsOf(node.results.at(0)) - 1;
  }

  // Whether `part` is the first or the second half of the last dim of `x`, which has 4 dims.
  bool IsHalfOf(const Argument& part, const Argument& x, int64_t which) const {
    const Node* slice = Maker(part, "aten::slice");
    const int64_t half = shapes_.FixedSize(part.value, 3);
    return slice != nullptr && slice->arguments[0].value == x.value && IsLastDim(*slice) &&
           half > 0 && 2 * half == shapes_.FixedSize(x.value, 3) &&
           SettingAt(*slice, "start", 0) == which * half && SettingAt(*slice, "step", 0) == 1;
  }

  // Whether a table has no gradient, and is made element by element from cat(angles, angles).
  bool HasEqualHalves(ValueId table) const {
    bool has_gradient = true;
    while (makers_[table] != nullptr && !is_written_[table]) {
      const Node& node = *makers_[table];
      const std::vector<ValueId> reads = ValuesOf(node);
      has_gradient = has_gradient && node.records_gradient;
      if (BaseName(node) == "cat")
        return !has_gradient && reads.size() == 2 && reads[0] == reads[1] && IsLastDim(node);
      const bool keeps_halves = node.op.hasTag(at::Tag::pointwise) ||
                                node.op.Is(OperatorTraits::Kind::kCast) ||
                                (BaseName(node) == "unsqueeze" && !IsLastDim(node));
      if (!keeps_halves || reads.size() != 1) return false;
      table = reads[0];
    }
    return false;
  }

  // Whether `table` has a row for each position of `x`, which all heads share.
  bool IsRotaryTable(const Argument& table, const Argument& x) const {
    if (shapes_.DimsOf(table.value) != 4 || shapes_.FixedSize(table.value, 1) != 1) return false;
    const auto agrees = [&](size_t dim) {
      return shapes_.Find(table.value)->dims[dim].example ==
             shapes_.Find(x.value)->dims[dim].example;
    };
    return agrees(2) && agrees(3) && HasEqualHalves(table.value);
  }

  // Matches x × cosines + cat(-x₂, x₁) × sines, where x₁ and x₂ are the halves of x.
  void FuseRotation(Node& node) const {
    const Node* straight = Maker(node.arguments[0], "aten::mul");
    const Node* crossed = Maker(node.arguments[1], "aten::mul");
    const Node* joined = crossed == nullptr ? nullptr : Maker(crossed->arguments[0], "aten::cat");
    if (straight == nullptr || joined == nullptr || joined->arguments[0].items.size() != 2) return;
    const Argument& x = straight->arguments[0];
    const Argument& cosines = straight->arguments[1];
    const Argument& sines = crossed->arguments[1];
    const Node* negated = Maker(joined->arguments[0].items[0], "aten::neg");
    if (negated != nullptr && IsNumber(FindArgument(node, "alpha"), 1) && IsLastDim(*joined) &&
        shapes_.DimsOf(x.value) == 4 && IsHalfOf(negated->arguments[0], x, 1) &&
        IsHalfOf(joined->arguments[0].items[1], x, 0) && IsRotaryTable(cosines, x) &&
        IsRotaryTable(sines, x))
      ReplaceCall(node, "lockstep::rotate_by_halves", {x, cosines, sines});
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
  bool fuses_all_;
  std::vector<const Node*> makers_;
  std::vector<bool> is_written_;
};

}  // namespace

void Fuse(Graph& graph, const RecordedShapes& shapes, Fusions fusions) {
  Fuser(graph, shapes, fusions).Run();
}

}  // namespace lockstep
