// The row rules of indexing, and of operators that select elements by a mask.
#include <algorithm>

#include "worker/engine/ops/dims.h"
#include "worker/engine/rows/rule.h"

namespace lockstep {
namespace {

// One index tensor, which picks along the dims [first, end) of the indexed tensor.
struct Subscript {
  size_t operand = 0;  // Its position in RowContext::operands.
  int64_t first = 0;
  int64_t end = 0;
  bool is_mask = false;
};

std::vector<Subscript> SubscriptsOf(const RowContext& context, RowRule rule) {
  if (rule == RowRule::kIndexAlong) {
    const int64_t dim =
        WrappedDim(SettingAt(context.node, "dim", 0).value(), context.operands[0].dims);
    return {{1, dim, dim + 1}};
  }
  std::vector<Subscript> subscripts;
  int64_t dim = 0;
  for (const Argument& item : ArgumentNamed(context.node, "indices").items) {
    if (item.kind != Argument::kValue) {
      ++dim;
      continue;
    }
    const c10::ScalarType type = context.example.shapes.TypeOf(item.value);
    const bool is_mask = type == at::kBool || type == at::kByte;
    const int64_t end = dim + (is_mask ? context.example.shapes.DimsOf(item.value) : 1);
    subscripts.push_back({subscripts.size() + 1, std::exchange(dim, end), end, is_mask});
  }
  return subscripts;
}

// If the subscript picks each entry from the row that the entry itself belongs to, returns the
// layout of the indexed tensor `x`.
std::optional<RowLayout> RowsPickedInPlace(const RowContext& context, const RowOperand& x,
                                           const Subscript& subscript) {
  const RowRole& index = context.operands[subscript.operand].role;
  const RowLayout& rows = x.role.rows;
  if (!x.has_rows() || index.kind != RowRole::kRows) return std::nullopt;
  if (subscript.is_mask)
    return subscript.first + index.rows.dim == rows.dim ? rows.MergedWith(index.rows)
                                                        : std::nullopt;
  if (!index.positions || subscript.first != rows.dim ||
      index.positions->extent != context.example.Size(x.value, rows.dim))
    return std::nullopt;
  return rows.MergedWith(index.positions->rows);
}

// The picked elements have the dims of `x` that no subscript covers, and the subscripts' broadcast
// dims. Those stand where the subscripts stood if these are adjacent, and else in front.
RowRoute PickingRoute(const RowContext& context, const std::vector<Subscript>& subscripts) {
  int64_t covered = 0;
  int64_t broadcast = 0;
  for (const Subscript& subscript : subscripts) {
    covered += subscript.end - subscript.first;
    broadcast = std::max(broadcast, context.operands[subscript.operand].dims);
  }
  const bool are_adjacent = subscripts.back().end - subscripts[0].first == covered;
  const int64_t place = are_adjacent ? subscripts[0].first : 0;
  const int64_t picked_dims = context.operands[0].dims - covered + broadcast;
  return [=, &context](const RowOperand& operand, int64_t dim) {
    const auto position = static_cast<size_t>(&operand - context.operands.data());
    if (position > subscripts.size()) return dim + picked_dims - operand.dims;
    if (position > 0) return place + broadcast - operand.dims + dim;
    int64_t kept_before = dim;
    for (const Subscript& subscript : subscripts) {
      if (dim >= subscript.first && dim < subscript.end) return kBlockedDim;
      if (dim >= subscript.end) kept_before -= subscript.end - subscript.first;
    }
    return kept_before < place ? kept_before : kept_before + broadcast;
  };
}

RowEffect Indexed(RowContext context, RowRule rule) {
  const std::vector<Subscript> subscripts = SubscriptsOf(context, rule);
  if (subscripts.empty()) return {RowEffect::kUnknown};
  const RowOperand x = context.operands[0];
  std::optional<RowLayout> picked_in_place;
  ValueId mask = -1;
  for (const Subscript& subscript : subscripts) {
    RowOperand& index = context.operands[subscript.operand];
    if (const std::optional<RowLayout> rows = RowsPickedInPlace(context, x, subscript)) {
      // The subscript carries the rows from here on.
      picked_in_place = rows;
      context.operands[0].role = {};
      index.role.positions.reset();
      if (subscript.is_mask) {
        mask = index.value;
        index.role.rows = {.selection = context.index};
      }
    } else if (subscript.is_mask && index.has_rows()) {
      return {};
    }
    if (subscript.is_mask) index.dims = 1;
  }
  const std::string_view name = BaseName(context.node);
  const bool reads = name == "index" || name == "index_select";
  if (reads) context.operands[0].role.positions.reset();
  RowEffect effect = FollowRoute(context, PickingRoute(context, subscripts));
  if (effect.kind != RowEffect::kKeeps) return effect;
  if (!reads) {
    if (!x.has_rows() || x.role.positions) return {};
    return {RowEffect::kKeeps, picked_in_place.value_or(effect.rows.At(x.role.rows.dim))};
  }
  effect.positions = x.role.positions;
  if (mask >= 0) {
    effect.rows.selection = context.index;
    effect.mask = mask;
  }
  return effect;
}

// The result lists the indices of the nonzero elements, as one matrix or as a vector for each dim.
RowEffect NonzeroIndices(const RowContext& context) {
  const RowOperand& x = context.operands.at(0);
  const RowLayout& rows = x.role.rows;
  if (x.role.positions || std::ssize(context.node.results) != x.dims) return {RowEffect::kUnknown};
  return {.kind = RowEffect::kKeeps,
          .rows = {.selection = context.index},
          .positions = RowPositions{rows, context.example.Size(x.value, rows.dim)},
          .positions_result = static_cast<size_t>(rows.dim),
          .mask = x.value};
}

}  // namespace

RowEffect EffectOfIndexing(const RowContext& context, RowRule rule) {
  if (rule == RowRule::kNonzero) return NonzeroIndices(context);
  if (rule != RowRule::kMaskedSelect) return Indexed(context, rule);
  const RowOperand& mask = context.operands.at(1);
  if (!mask.has_rows() || FollowRoute(context, BroadcastRoute(context)).kind != RowEffect::kKeeps)
    return {};
  return {.kind = RowEffect::kKeeps, .rows = {.selection = context.index}, .mask = mask.value};
}

}  // namespace lockstep
