#include "common/status.h"
#include "worker/engine/ops/experts/experts.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {
namespace {

// A weight that is sharded by its inputs has no bias here, as Decompose has taken that out.
std::optional<Rule> Linear(const RuleContext& context) {
  const int64_t last = context.Dims(context[0]) - 1;
  const Cut* weight = context.CutOf(context[1]);
  const Cut* input = context.CutOf(context[0]);
  if (weight == nullptr) {
    if (input == nullptr || input->dim == last) return std::nullopt;
    return Rule{{{context[0], *input}}, *input};
  }
  if (weight->dim == 1) return Rule{{{context[0], weight->At(last)}, {context[1], *weight}}};
  return Rule{{{context[1], *weight}, {context[2], *weight}}, weight->At(last)};
}

// Each tensor slice has a part of every expert's inner features, and routes all tokens.
std::optional<Rule> Experts(const RuleContext& context) {
  if (context.CutOf(context[kExpertsUp]) == nullptr) return std::nullopt;
  Rule rule;
  for (const size_t stack : {kExpertsUp, kExpertsUpBias, kExpertsDown}) {
    if (const Cut* cut = context.CutOf(context[stack])) rule.needs[context[stack]] = *cut;
  }
  rule.patch = [](Node& node, int slice) {
    *FindArgument(node, "adds_down_bias") = Argument::Constant(slice == 0);
  };
  return rule;
}

std::optional<Rule> BatchedProduct(const RuleContext& context) {
  const Cut& cut = context.cuts.begin()->second;
  const int64_t dims = context.Dims(context.result());
  Rule rule = {.needs = {}, .result = cut};
  for (const ValueId value : {context[0], context[1]}) {
    if (context.Dims(value) != dims || cut.dim >= dims - 2) return std::nullopt;
    if (context.Shape(value)[cut.dim] == cut.size()) rule.needs[value] = cut;
  }
  return rule;
}

std::optional<Rule> Embedding(const RuleContext& context) {
  const Cut* table = context.CutOf(context[0]);
  if (table == nullptr) return Rule{context.cuts, context.cuts.at(context[1])};
  if (table->dim == 1) return Rule{{{context[0], *table}}, table->At(context.Dims(context[1]))};
  if (table->parts > 1 || context.node.arguments[3].constant != false) return std::nullopt;
  const auto patch = [cut = *table](Node& node, int slice) {
    ReplaceCall(node, "lockstep::embedding_slice",
                {node.arguments[0], node.arguments[1], node.arguments[2],
                 Argument::Constant(cut.borders[slice])});
  };
  return Rule{{{context[0], *table}}, {}, patch};
}

// Attention is sharded by heads. The keys and values may have fewer heads than the queries.
MaybeRule Attention(const RuleContext& context) {
  const int64_t dim = context.Dims(context[0]) - 3;
  const Cut* cut = context.CutOf(context[0]);
  if (cut == nullptr || cut->dim != dim || cut->parts > 1) return std::nullopt;
  Rule rule = {{{context[0], *cut}}, *cut};
  for (const ValueId value : {context[1], context[2]}) {
    if (context.Dims(value) != context.Dims(context[0])) return std::nullopt;
    const int64_t heads = context.Shape(value)[dim];
    if (heads == 1) continue;
    Cut& need = rule.needs[value] = *cut;
    for (int64_t& border : need.borders) {
      if (border * heads % cut->size() != 0)
        return BadInput("splits one of the ", heads, " key/value heads of ",
                        Describe(context.node));
      border = border * heads / cut->size();
    }
  }
  if (const ValueId mask = context[3];
      context.HasShape(mask) && context.Dims(mask) >= 3 && context.Shape(mask).end()[-3] > 1) {
    rule.needs[mask] = cut->At(context.Dims(mask) - 3);
  }
  if (const ValueId sinks = ArgumentNamed(context.node, "sinks").value; sinks >= 0)
    rule.needs[sinks] = cut->At(0);
  return rule;
}

// Each slice of the classes gives one entry along dim 0 of the result.
std::optional<Rule> ByClasses(const RuleContext& context, size_t argument, int64_t dim) {
  const Cut* classes = context.CutOf(context[argument]);
  if (classes == nullptr || classes->dim != dim || classes->parts > 1) return std::nullopt;
  const auto patch = [cut = *classes](Node& node, int slice) {
    node.arguments.back() = Argument::Constant(cut.borders[slice]);
  };
  Rule rule = {
      {{context[argument], *classes}}, Cut::Evenly(0, classes->slices(), classes->slices()), patch};
  if (context.key() == RuleKey::kHead) rule.needs[context[2]] = *classes;
  return rule;
}

}  // namespace

MaybeRule ProductRule(const RuleContext& context) {
  if (context.node.arguments.size() < 2 || !context.HasShape(context[0]) ||
      !context.HasShape(context[1]))
    return std::nullopt;
  switch (context.key()) {
    case RuleKey::kLinear:
      return Linear(context);
    case RuleKey::kExperts:
      return Experts(context);
    case RuleKey::kBatchedProduct:
      return BatchedProduct(context);
    case RuleKey::kEmbedding:
      return Embedding(context);
    case RuleKey::kAttention:
      return Attention(context);
    case RuleKey::kClassStatistics:
      return ByClasses(context, /*argument=*/0, /*dim=*/1);
    case RuleKey::kHead:
      return ByClasses(context, /*argument=*/1, /*dim=*/0);
    default:
      return std::nullopt;
  }
}

}  // namespace lockstep
