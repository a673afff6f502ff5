// The rules for a context cut. The length of the rows is known only when a micro-batch runs, so
// these rules write no size of the example into a node.

#include <algorithm>

#include "worker/engine/graph/editor.h"
#include "worker/engine/ops/dims.h"
#include "worker/engine/ops/experts/experts.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {
namespace {

// The same cut of tokens, for a dim of `value` that holds any number of rows.
std::optional<Cut> TokensAt(const RuleContext& context, const Cut& cut, ValueId value,
                            int64_t dim) {
  if (!context.HasShape(value) || dim < 0 || dim >= context.Dims(value)) return std::nullopt;
  const int64_t size = context.Shape(value)[dim];
  if (size == 0 || size % cut.borders.back() != 0) return std::nullopt;
  Cut found = cut.At(dim);
  found.parts = size / cut.borders.back();
  return found;
}

// The tokens stay in one dim, which may gain or lose the dims before it.
std::optional<Rule> ViewOfTokens(const RuleContext& context, const Cut& cut) {
  const Node& node = context.node;
  const int64_t dims = context.Dims(context[0]);
  // A slice may have a single token.
  if (node.op.schema().overload_name() == "dtype" ||
      (BaseName(node) == "squeeze" && NamedDims(node, dims).contains(cut.dim)))
    return std::nullopt;
  const auto after = [&](ValueId value, int64_t dim) {
    return c10::multiply_integers(context.Shape(value).slice(dim + 1));
  };
  for (int64_t dim = 0; dim < context.Dims(context.result()); ++dim) {
    const std::optional<Cut> result = TokensAt(context, cut, context.result(), dim);
    if (!result || after(context.result(), dim) != after(context[0], cut.dim)) continue;
    // The position of the tokens' size among the node's sizes, if it is one of them.
    int64_t index = BaseName(node).ends_with("view") || BaseName(node) == "reshape" ? dim : -1;
    const bool unflattens = BaseName(node) == "unflatten";
    if (unflattens && WrappedDim(node.arguments[1].constant.toInt(), dims) == cut.dim)
      index = dim - cut.dim;
    const auto patch = [=](Node& local, int slice) {
      if (index < 0) return;
      // A slice may have other strides than the whole.
      if (!unflattens) ReplaceCall(local, "aten::reshape", local.arguments);
      Argument& size = SizeAt(local.arguments[unflattens ? 2 : 1], index);
      size = {.kind = Argument::kSizeOfSlice, .constant = slice, .items = {size}};
    };
    return Rule{{{context[0], cut}}, result, patch};
  }
  return std::nullopt;
}

std::optional<Rule> AttentionOverTokens(const RuleContext& context, const Cut& cut) {
  Rule rule = {.needs = {}, .result = cut, .runs_by_heads = true};
  for (const ValueId heads : {context[0], context[1], context[2]}) {
    if (cut.dim != 2 || cut.parts > 1 || context.Dims(heads) != 4 ||
        context.Shape(heads)[2] != cut.size())
      return std::nullopt;
    rule.needs[heads] = cut;
  }
  return rule;
}

// Each table has its positions in the dim before the last.
std::optional<Rule> RotationOfTokens(const RuleContext& context, const Cut& cut) {
  if (cut.dim != 2) return std::nullopt;
  Rule rule = {{{context[0], cut}}, cut};
  for (const ValueId table : {context[1], context[2]}) {
    const std::optional<Cut> need = TokensAt(context, cut, table, context.Dims(table) - 2);
    if (!need) return std::nullopt;
    rule.needs[table] = *need;
  }
  return rule;
}

// Covers the operators of head.h and classes.h, whose targets list the tokens row after row.
std::optional<Rule> ScoresOfTokens(const RuleContext& context, const Cut& cut) {
  const ValueId targets = ArgumentNamed(context.node, "targets").value;
  const std::optional<Cut> need = TokensAt(context, cut, targets, 0);
  const bool is_head = context.key() == RuleKey::kHead;
  if (!need || context.Dims(targets) != 1 || cut.dim != context.Dims(context[0]) - 2 ||
      (!is_head && cut.dim != 0))
    return std::nullopt;
  Rule rule = {{{context[0], cut}, {targets, *need}}};
  if (context.Dims(context.result()) > 0) rule.result = need->At(2);
  // The host has counted the targets of whole rows only.
  if (is_head)
    rule.patch = [](Node& node, int) { *FindArgument(node, "count") = Argument::Constant(-1); };
  return rule;
}

// All tensors have the tokens in the same dim, and the results have them in `result_dim`.
std::optional<Rule> AlikeInTokens(const RuleContext& context, const Cut& cut, int64_t result_dim) {
  Rule rule = {.needs = {}, .result = cut.At(result_dim)};
  const int64_t dims = context.Dims(context.cuts.begin()->first);
  for (const ValueId value : ValuesOf(context.node)) {
    if (!context.HasShape(value)) continue;
    if (context.Dims(value) != dims || context.Shape(value)[cut.dim] != cut.size())
      return std::nullopt;
    rule.needs[value] = cut;
  }
  return rule;
}

// Covers what routers and rotary embeddings use besides the operators that have a rule for any cut.
// The rules of rows/ have sorted those operators already.
std::optional<Rule> ByRowRule(const RuleContext& context, const Cut& cut) {
  using Rows = OperatorTraits::Rows;
  static const std::set<std::string_view> kAlongDims = {
      "all", "any",  "argmax",  "argmin",      "argsort", "gather",         "glu", "max",
      "min", "norm", "scatter", "scatter_add", "sort",    "take_along_dim", "topk"};
  const Node& node = context.node;
  const std::string_view name = BaseName(node);
  const int64_t dims = context.Dims(context.cuts.begin()->first);
  const int64_t result_dims = context.Dims(context.result());
  const Rows rows = node.op.traits().rows;
  if (rows == Rows::kElementwise && name != "in_order" &&
      FindArgument(node, "reduction") == nullptr)
    return Pointwise(context, result_dims);
  if (name == "in_order" || name == "view_as_real" ||
      (name == "view_as_complex" && cut.dim < result_dims) ||
      (name == "one_hot" && SettingAt(node, "num_classes", 0) > 0))
    return AlikeInTokens(context, cut, cut.dim);
  if (rows == Rows::kPermutation)
    return AlikeInTokens(context, cut, PermutedDim(node, dims, cut.dim));
  // This is table[indices], for a whole table.
  if (name == "index" && node.arguments[1].items.size() == 1 &&
      context.CutOf(context[0]) == nullptr &&
      context.shapes[context.cuts.begin()->first].toTensor().scalar_type() == at::kLong)
    return Rule{context.cuts, cut};
  if (name == "stack") {
    const bool is_before = *NamedDims(node, result_dims).begin() <= cut.dim;
    return AlikeInTokens(context, cut, cut.dim + (is_before ? 1 : 0));
  }
  const std::set<int64_t> working = NamedDims(node, dims);
  const bool repeats = name == "repeat_interleave" && ValuesOf(node).size() == 1;
  if ((!kAlongDims.contains(name) && !repeats) || working.contains(cut.dim)) return std::nullopt;
  const int64_t gone =
      result_dims == dims ? 0 : std::distance(working.begin(), working.lower_bound(cut.dim));
  return AlikeInTokens(context, cut, cut.dim - gone);
}

// Whether the node is x[:], along any dim.
bool KeepsAllIndices(const Node& node) {
  const auto is_absent_or = [&](const char* name, int64_t number) {
    const Argument& bound = ArgumentNamed(node, name);
    return bound.kind == Argument::kConstant &&
           (bound.constant.isNone() || bound.constant == number);
  };
  return BaseName(node) == "slice" && is_absent_or("start", 0) && is_absent_or("end", INT64_MAX) &&
         is_absent_or("step", 1);
}

}  // namespace

MaybeRule TokenRule(const RuleContext& context) {
  const Cut* first = context.CutOf(context[0]);
  switch (context.key()) {
    case RuleKey::kLinear:
    case RuleKey::kEmbedding:
    case RuleKey::kBatchedProduct:
      return ProductRule(context);
    case RuleKey::kAlongDims:
      if (KeepsAllIndices(context.node)) return Rule{context.cuts, *first};
      [[fallthrough]];
    case RuleKey::kSplit:
    case RuleKey::kLastDims:
    case RuleKey::kPermutation:
    case RuleKey::kExpand:
      return ShapeRule(context);
    case RuleKey::kNone:
      return ByRowRule(context, context.cuts.begin()->second);
    default:
      break;
  }
  if (first == nullptr) return std::nullopt;
  switch (context.key()) {
    case RuleKey::kView:
      return ViewOfTokens(context, *first);
    case RuleKey::kAttention:
      return AttentionOverTokens(context, *first);
    case RuleKey::kRotation:
      return RotationOfTokens(context, *first);
    case RuleKey::kHead:
    case RuleKey::kClassStatistics:
      return ScoresOfTokens(context, *first);
    case RuleKey::kExperts:
      if (first->dim != 0) return std::nullopt;
      return Rule{{{context[kExpertsInput], *first},
                   {context[kExpertsChoices], *first},
                   {context[kExpertsWeights], *first}},
                  *first};
    default:
      return std::nullopt;
  }
}

}  // namespace lockstep
