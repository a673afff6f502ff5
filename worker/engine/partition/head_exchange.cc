#include "worker/engine/partition/head_exchange.h"

#include <numeric>

#include "common/status.h"
#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/shapes.h"

namespace lockstep {

absl::StatusOr<HeadExchange> HeadExchange::Plan(const Node& node, const Values& shapes,
                                                const std::optional<Rule>& tensor_rule,
                                                const Cut& tokens) {
  HeadExchange exchange(node, shapes, tensor_rule.value_or(Rule()).needs, tokens);
  if (tensor_rule) exchange.by_tensor_[node.results[0]] = tensor_rule->result.value();
  for (const auto& [value, cut] : exchange.by_tensor_) {
    if (cut.size() % cut.slices() != 0)
      return BadInput("needs the same number of heads in each tensor slice of ", Describe(node));
  }
  const int64_t heads = exchange.ShapeOf(node.arguments[0].value).size(1);
  if (heads < tokens.slices()) {
    return BadInput("needs a head for each slice, and ", Describe(node), " has ", heads,
                    tensor_rule ? " in each tensor slice" : "");
  }
  exchange.heads_ = Cut::Evenly(1, heads, tokens.slices());
  return exchange;
}

at::Tensor HeadExchange::ShapeOf(ValueId value) const {
  const at::Tensor& whole = shapes_[value].toTensor();
  const auto cut = by_tensor_.find(value);
  if (cut == by_tensor_.end()) return whole;
  std::vector<int64_t> shape = whole.sizes().vec();
  shape[cut->second.dim] = cut->second.Length(0);
  return Meta(shape, whole.scalar_type());
}

bool HeadExchange::HasOnlyHeads(ValueId value) const {
  if (value == ArgumentNamed(node_, "sinks").value) return true;
  if (value != ArgumentNamed(node_, "attn_mask").value || !shapes_[value].isTensor()) return false;
  const at::Tensor& mask = shapes_[value].toTensor();
  return mask.dim() >= 3 && mask.size(-3) > 1;
}

Cells HeadExchange::ToHeads(ValueId value, Cells cells, CellWriter& writer, Graph& graph) const {
  if (!cells.cuts[kSpatialCut] && !HasOnlyHeads(value)) return cells;
  cells.cuts[kTensorCut].reset();
  at::Tensor shape = ShapeOf(value);
  if (HasOnlyHeads(value)) {
    return writer.Move(cells, kSpatialCut,
                       {Move::kSplit, heads_.At(std::max<int64_t>(shape.dim() - 3, 0))}, shape,
                       node_);
  }
  // Where several slices share a head of keys or values, each needs a copy of it.
  const int64_t sharing = heads_.size() / shape.size(1);
  int64_t kept = sharing;
  for (const int64_t border : heads_.borders) kept = std::gcd(kept, border);
  if (kept < sharing) {
    std::vector<int64_t> sizes = shape.sizes().vec();
    sizes[1] *= sharing / kept;
    shape = Meta(sizes, shape.scalar_type());
    const Cells shared = std::exchange(cells, writer.Fresh(cells, shape));
    for (size_t i = 0; i < cells.ids.size(); ++i) {
      GraphEditor(graph).For(node_).Append(
          "aten::repeat_interleave.self_int",
          {Argument::Of(shared.ids[i]), Argument::Constant(sharing / kept), Argument::Constant(1)},
          {cells.ids[i]});
    }
  }
  Cut target = heads_;
  for (int64_t& border : target.borders) border /= kept;
  return writer.Move(cells, kSpatialCut, {.kind = Move::kRecut, .cut = tokens_, .target = target},
                     shape, node_);
}

Cells HeadExchange::ToTokens(const Cells& result, CellWriter& writer) const {
  const ValueId value = node_.results[0];
  Cells cells =
      writer.Move(result, kSpatialCut, {.kind = Move::kRecut, .cut = heads_, .target = tokens_},
                  ShapeOf(value), node_);
  if (by_tensor_.contains(value)) cells.cuts[kTensorCut] = by_tensor_.at(value);
  return cells;
}

}  // namespace lockstep
