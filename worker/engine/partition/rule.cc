#include "worker/engine/partition/rule.h"

#include <ATen/core/Reduction.h>

namespace lockstep {
namespace {

std::optional<Rule> Loss(const RuleContext& context) {
  const std::optional<int64_t> reduction = SettingAt(context.node, "reduction", 0);
  const Cut* cut = context.CutOf(context[0]);
  if (cut == nullptr || !reduction || (cut->is_of_tokens && reduction == at::Reduction::Mean))
    return std::nullopt;
  if (context.key() == RuleKey::kElementLoss) {
    std::optional<Rule> rule = Pointwise(context, context.Dims(context[0]));
    if (reduction == at::Reduction::Mean) rule->averaged = *cut;
    if (reduction != at::Reduction::None) rule->result.reset();
    return rule;
  }
  // The targets lack dim 1, the classes.
  if (reduction != at::Reduction::Sum || cut->dim == 1 ||
      context.Dims(context[1]) == context.Dims(context[0]))
    return std::nullopt;
  return Rule{
      .needs = {{context[0], *cut}, {context[1], cut->At(std::max<int64_t>(cut->dim - 1, 0))}}};
}

}  // namespace

// All arguments are sharded like the first sharded one, with their dims aligned as in broadcasting.
std::optional<Rule> Pointwise(const RuleContext& context, int64_t dims) {
  const std::vector<ValueId> reads = ValuesOf(context.node);
  const ValueId leader =
      *std::ranges::find_if(reads, [&](ValueId id) { return context.cuts.contains(id); });
  const Cut& cut = context.cuts.at(leader);
  const int64_t from_end = context.Dims(leader) - cut.dim;
  Rule rule = {.needs = {}, .result = cut.At(dims - from_end)};
  for (const ValueId value : reads) {
    if (!context.HasShape(value)) continue;
    const int64_t dim = context.Dims(value) - from_end;
    if (dim >= 0 && context.Shape(value)[dim] == cut.size()) rule.needs[value] = cut.At(dim);
  }
  return rule;
}

MaybeRule FindRule(const RuleContext& context) {
  if (context.node.results.empty() || !context.HasShape(context.result())) return std::nullopt;
  const RuleKey key = context.key();
  if (key == RuleKey::kElementLoss || key == RuleKey::kClassLoss) return Loss(context);
  // With one argument, `where` is not pointwise but finds the indices of the true elements.
  const bool finds_indices =
      BaseName(context.node) == "where" && context.node.arguments.size() == 1;
  if (!finds_indices &&
      (key == RuleKey::kPointwise || context.node.op.hasTag(at::Tag::pointwise))) {
    return Pointwise(context, context.Dims(context.result()));
  }
  if (context.cuts.begin()->second.is_of_tokens) return TokenRule(context);
  for (const auto find : {ProductRule, WindowRule, ShapeRule}) {
    MaybeRule rule = find(context);
    if (!rule.ok() || *rule) return rule;
  }
  return std::nullopt;
}

}  // namespace lockstep
