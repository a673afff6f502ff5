#include "worker/engine/rows/rule.h"

#include <ATen/core/Reduction.h>

#include <algorithm>

namespace lockstep {
namespace {

RowRule RuleOfPartition(OperatorTraits::Partition partition) {
  using enum OperatorTraits::Partition;
  static const std::map<OperatorTraits::Partition, RowRule> kRules = {
      {kPointwise, RowRule::kElementwise},
      {kElementLoss, RowRule::kElementwise},
      {kClassLoss, RowRule::kClassLoss},
      {kLinear, RowRule::kLinear},
      {kBatchedProduct, RowRule::kProduct},
      {kEmbedding, RowRule::kEmbedding},
      {kAttention, RowRule::kAttention},
      {kConvolution, RowRule::kFirstDim},
      {kPadding, RowRule::kPadding},
      {kMaxPooling, RowRule::kFirstDim},
      {kAveragePooling, RowRule::kFirstDim},
      {kAdaptivePooling, RowRule::kFirstDim},
      {kView, RowRule::kView},
      {kPermutation, RowRule::kPermutation},
      {kExpand, RowRule::kExpand},
      {kAlongDims, RowRule::kAlongDims},
      {kSplit, RowRule::kAlongDims},
      {kLastDims, RowRule::kLastDims}};
  return kRules.contains(partition) ? kRules.at(partition) : RowRule::kAsPartition;
}

// A loss first has a value for each row, which its `reduction` may then add up.
RowEffect Reduced(const Node& node, RowEffect effect) {
  const std::optional<int64_t> reduction = SettingAt(node, "reduction", 0);
  if (effect.kind != RowEffect::kKeeps || reduction.value_or(0) == at::Reduction::None)
    return effect;
  effect.kind = reduction == at::Reduction::Sum ? RowEffect::kSums : RowEffect::kAverages;
  return effect;
}

RowEffect Elementwise(RowContext context) {
  const bool copies = context.node.op.traits().keeps_elements ||
                      BaseName(context.node) == "clone" || BaseName(context.node) == "contiguous";
  std::optional<RowPositions> positions;
  if (copies && !context.operands.empty()) positions.swap(context.operands[0].role.positions);
  RowEffect effect = FollowRoute(context, BroadcastRoute(context));
  effect.positions = positions;
  return effect;
}

// The logits have their classes along dim 1. Class indices lack that dim, as the losses do.
RowEffect ClassLoss(const RowContext& context) {
  const int64_t dims = context.operands.at(0).dims;
  return FollowRoute(context, [&](const RowOperand& operand, int64_t dim) {
    if (operand.argument > 1 || dims < 2) return kBlockedDim;
    if (operand.dims < dims || dim == 0) return dim;
    return dim == 1 ? kBlockedDim : dim - 1;
  });
}

RowEffect EffectBeforeReduction(const RowContext& context, RowRule rule) {
  switch (rule) {
    case RowRule::kAsPartition:
      return {RowEffect::kUnknown};
    case RowRule::kWholeBatch:
      return {RowEffect::kIgnores};
    case RowRule::kElementwise:
      return Elementwise(context);
    case RowRule::kClassLoss:
      return ClassLoss(context);
    case RowRule::kView:
    case RowRule::kPermutation:
    case RowRule::kExpand:
    case RowRule::kRepeat:
    case RowRule::kRepeatElements:
    case RowRule::kInsertsDim:
    case RowRule::kAppendsDim:
    case RowRule::kFromSizes:
    case RowRule::kLikeFirst:
    case RowRule::kRange:
      return EffectOfShaping(context, rule);
    case RowRule::kFirstDim:
    case RowRule::kLastDims:
    case RowRule::kLastTwoDims:
    case RowRule::kAlongDims:
    case RowRule::kGather:
    case RowRule::kBatchNorm:
    case RowRule::kPadding:
      return EffectAlongDims(context, rule);
    case RowRule::kLinear:
    case RowRule::kProduct:
    case RowRule::kEinsum:
    case RowRule::kEmbedding:
    case RowRule::kEmbeddingBag:
    case RowRule::kAttention:
    case RowRule::kRecurrent:
      return EffectOfProduct(context, rule);
    case RowRule::kIndex:
    case RowRule::kIndexAlong:
    case RowRule::kMaskedSelect:
    case RowRule::kNonzero:
      return EffectOfIndexing(context, rule);
  }
  return {};
}

bool MakesRows(RowRule rule) {
  return rule == RowRule::kFromSizes || rule == RowRule::kRange || rule == RowRule::kExpand ||
         rule == RowRule::kRepeat;
}

// Whether a size that depends on the rows can only be the size of the rows' own dim.
bool AcceptsRowSize(const Node& node, RowRule rule) {
  return MakesRows(rule) || rule == RowRule::kView || rule == RowRule::kInsertsDim ||
         rule == RowRule::kRepeatElements || BaseName(node).starts_with("slice") ||
         node.op.traits().partition == OperatorTraits::Partition::kSplit;
}

}  // namespace

const RecordedShapes::Shape& ExampleBatch::Shape(ValueId value) const {
  const RecordedShapes::Shape* shape = shapes.Find(value);
  TORCH_CHECK(shape != nullptr, "a tensor has no recorded shape");
  return *shape;
}

std::vector<int64_t> ExampleBatch::RowDims(ValueId value) const {
  const auto counts_rows = [&](const std::string& symbol) { return symbols.contains(symbol); };
  std::vector<int64_t> dims;
  for (int64_t dim = 0; dim < shapes.DimsOf(value); ++dim) {
    if (std::ranges::any_of(Shape(value).dims[dim].symbols, counts_rows)) dims.push_back(dim);
  }
  return dims;
}

RowRule RowRuleOf(const Node& node) {
  const OperatorTraits& traits = node.op.traits();
  // These names have one overload that works element by element, and another that does not.
  if (BaseName(node) == "where" && node.arguments.size() == 1) return RowRule::kNonzero;
  if (node.op.hasTag(at::Tag::pointwise) && traits.rows != RowRule::kLikeFirst)
    return RowRule::kElementwise;
  if (traits.rows == RowRule::kAlongDims && node.op.schema().overload_name() == "other")
    return RowRule::kElementwise;
  return traits.rows != RowRule::kAsPartition ? traits.rows : RuleOfPartition(traits.partition);
}

bool TakesAsSize(const Node& node, size_t argument) {
  c10::TypePtr type = node.op.schema().arguments()[argument].type();
  while (!type->containedTypes().empty()) type = type->containedTypes()[0];
  return type->kind() == c10::IntType::Kind || RowRuleOf(node) == RowRule::kRange;
}

RowEffect FollowRoute(const RowContext& context, const RowRoute& route) {
  std::optional<RowLayout> rows;
  for (const RowOperand& operand : context.operands) {
    if (!operand.has_rows()) continue;
    const RowLayout routed = operand.role.rows.At(route(operand, operand.role.rows.dim));
    if (operand.role.positions || routed.dim == kBlockedDim || (rows && rows->dim != routed.dim))
      return {};
    rows = rows ? rows->MergedWith(routed) : routed;
    if (!rows) return {};
  }
  if (!rows) return {RowEffect::kIgnores};
  for (const RowOperand& operand : context.operands) {
    for (int64_t dim = 0; dim < operand.dims; ++dim) {
      const bool holds_rows = operand.has_rows() && dim == operand.role.rows.dim;
      if (!holds_rows && route(operand, dim) == rows->dim &&
          context.example.shapes.FixedSize(operand.value, dim) != 1)
        return {};
    }
  }
  return {rows->dim >= 0 ? RowEffect::kKeeps : RowEffect::kSums, *rows};
}

RowRoute BroadcastRoute(const RowContext& context) {
  int64_t most = 0;
  for (const RowOperand& operand : context.operands) most = std::max(most, operand.dims);
  return [most](const RowOperand& operand, int64_t dim) { return dim + most - operand.dims; };
}

RowEffect EffectOnRows(const RowContext& context) {
  const RowRule rule = RowRuleOf(context.node);
  const bool reads_rows = std::ranges::any_of(context.operands, &RowOperand::has_rows);
  if (context.takes_row_size &&
      !(reads_rows ? AcceptsRowSize(context.node, rule) : MakesRows(rule)))
    return {};
  if (!reads_rows && !MakesRows(rule)) return {RowEffect::kIgnores};
  return Reduced(context.node, EffectBeforeReduction(context, rule));
}

}  // namespace lockstep
