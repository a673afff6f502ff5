// The row rules of views, of joins along a new dim, and of operators that make a new tensor.
#include <algorithm>

#include "worker/engine/ops/dims.h"
#include "worker/engine/rows/rule.h"

namespace lockstep {
namespace {

// Multiplies the example's sizes of the dims [first, end).
int64_t SpanOfDims(const ExampleBatch& example, ValueId value, int64_t first, int64_t end) {
  int64_t elements = 1;
  for (int64_t dim = first; dim < end; ++dim) elements *= example.Size(value, dim);
  return elements;
}

RowEffect KeepAt(const RowOperand& operand, const RowLayout& rows) {
  return {.kind = RowEffect::kKeeps, .rows = rows, .positions = operand.role.positions};
}

// The entries of a selection stay whole if as many elements lie outside of their dim as before.
RowEffect ViewOfSelection(const RowContext& context, const RowOperand& x) {
  const ExampleBatch& example = context.example;
  const std::vector<int64_t> dims = example.RowDims(context.result());
  if (dims.size() != 1 || SpanOfDims(example, context.result(), 0, dims[0]) !=
                              SpanOfDims(example, x.value, 0, x.role.rows.dim))
    return {};
  return KeepAt(x, x.role.rows.At(dims[0]));
}

// A view keeps the distance from one row to the next in row-major order. One dim of the result must
// span all rows at that distance.
RowEffect ViewOfRows(const RowContext& context, const RowOperand& x) {
  if (!x.has_rows()) return {};
  if (x.role.rows.is_selected()) return ViewOfSelection(context, x);
  const ExampleBatch& example = context.example;
  const RowLayout& rows = x.role.rows;
  const int64_t pass =
      SpanOfDims(example, x.value, rows.dim, x.dims) / std::max<int64_t>(rows.repeats, 1);
  const int64_t distance = pass / example.rows;
  for (int64_t dim = 0; dim < context.ResultDims() && distance > 0; ++dim) {
    const int64_t step = SpanOfDims(example, context.result(), dim + 1, context.ResultDims());
    const int64_t size = example.Size(context.result(), dim);
    if (step <= 0 || distance % step != 0 || step * size % pass != 0) continue;
    const bool fits_any = rows.repeats == RowLayout::kAnyRepeats && size != example.rows;
    return KeepAt(x, {dim, fits_any ? RowLayout::kAnyRepeats : step * size / pass});
  }
  return {};
}

// The effect of an operator that gives its result a dim for the rows, along which it is uniform.
// With a fixed batch, the first new dim of that size is taken to be it. A wrong guess later meets a
// tensor that has no rows, and so gives a needless warning at worst.
RowEffect NewRows(const RowContext& context, const std::function<bool(int64_t dim)>& is_new) {
  const ExampleBatch& example = context.example;
  const ValueId result = context.result();
  std::vector<int64_t> dims = example.RowDims(result);
  for (int64_t dim = 0; example.is_fixed && dims.empty() && dim < context.ResultDims(); ++dim) {
    if (example.Size(result, dim) == example.rows && is_new(dim)) dims = {dim};
  }
  if (dims.empty() && !context.takes_row_size) return {RowEffect::kIgnores};
  if (dims.size() != 1 || !is_new(dims[0])) return {};
  RowLayout rows = {dims[0]};
  for (const std::string& symbol : example.Shape(result).dims[rows.dim].symbols) {
    if (example.symbols.contains(symbol))
      rows.selection = std::max(rows.selection, example.symbols.at(symbol));
  }
  if (!rows.is_selected() && example.Size(result, rows.dim) != example.rows)
    rows.repeats = RowLayout::kAnyRepeats;
  return {RowEffect::kKeeps, rows};
}

bool AnyDim(int64_t /*dim*/) { return true; }

// Covers expand and repeat, which add dims in front.
RowEffect Enlarged(const RowContext& context, const RowOperand& x) {
  const ExampleBatch& example = context.example;
  const int64_t added = context.ResultDims() - x.dims;
  if (!x.has_rows()) {
    return NewRows(context, [&](int64_t dim) {
      return dim < added || example.shapes.FixedSize(x.value, dim - added) == 1;
    });
  }
  RowLayout rows = x.role.rows.At(x.role.rows.dim + added);
  const int64_t size = example.Size(x.value, x.role.rows.dim);
  if (size <= 0) return {};
  const int64_t copies = example.Size(context.result(), rows.dim) / size;
  if (copies != 1 && rows.is_selected()) return {};
  rows.repeats *= copies;
  return KeepAt(x, rows);
}

// Only a range from 0 with a fixed step numbers the rows.
RowEffect RangeOfRows(const RowContext& context) {
  const Argument* start = FindArgument(context.node, "start");
  const Argument* step = FindArgument(context.node, "step");
  RowEffect effect = NewRows(context, AnyDim);
  if (effect.kind != RowEffect::kKeeps) return effect;
  if ((start != nullptr && !(start->constant.isScalar() && start->constant.toScalar().equal(0))) ||
      (step != nullptr && !step->constant.isInt()))
    return context.takes_row_size ? RowEffect() : RowEffect{RowEffect::kIgnores};
  effect.rows.repeats = 1;
  effect.positions = {effect.rows, context.example.Size(context.result(), 0) *
                                       (step == nullptr ? 1 : step->constant.toInt())};
  return effect;
}

RowEffect RepeatedElements(const RowContext& context, const RowOperand& x) {
  const Argument& times = ArgumentNamed(context.node, "repeats");
  const bool has_dim = ConstantInts(FindArgument(context.node, "dim")).has_value();
  if (!times.constant.isInt() || (!has_dim && x.dims > 1)) return {RowEffect::kUnknown};
  return KeepAt(x, x.role.rows);
}

}  // namespace

RowEffect EffectOfShaping(const RowContext& context, RowRule rule) {
  if (rule == RowRule::kFromSizes) return NewRows(context, AnyDim);
  if (rule == RowRule::kRange) return RangeOfRows(context);
  const RowOperand& x = context.operands.at(0);
  const RowLayout& rows = x.role.rows;
  switch (rule) {
    case RowRule::kView:
      return ViewOfRows(context, x);
    case RowRule::kPermutation:
      return KeepAt(x, rows.At(PermutedDim(context.node, x.dims, rows.dim)));
    case RowRule::kExpand:
    case RowRule::kRepeat:
      return Enlarged(context, x);
    case RowRule::kRepeatElements:
      return RepeatedElements(context, x);
    case RowRule::kInsertsDim: {
      const int64_t inserted =
          WrappedDim(SettingAt(context.node, "dim", 0).value(), context.ResultDims());
      return FollowRoute(
          context, [&](const RowOperand&, int64_t dim) { return dim < inserted ? dim : dim + 1; });
    }
    case RowRule::kAppendsDim:
      // Without a number of classes, one_hot takes the largest class of all rows.
      if (SettingAt(context.node, "num_classes", 0) == -1) return {};
      return FollowRoute(context, BroadcastRoute(context));
    default: {
      // Random numbers differ from entry to entry, so they fix the order of the rows.
      const bool draws =
          context.node.op.traits().is_random && rows.repeats == RowLayout::kAnyRepeats;
      return x.has_rows() ? RowEffect{RowEffect::kKeeps, draws ? RowLayout{rows.dim} : rows}
                          : RowEffect{RowEffect::kIgnores};
    }
  }
}

}  // namespace lockstep
