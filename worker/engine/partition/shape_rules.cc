#include <algorithm>
#include <set>

#include "common/status.h"
#include "worker/engine/ops/dims.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {
namespace {

int64_t Inner(at::IntArrayRef shape, int64_t dim) {
  return c10::multiply_integers(shape.slice(dim + 1));
}

// Makes the sizes that a view names those of one slice of its result, which `cut` shards.
void Resize(Node& node, int64_t input_dims, const Cut& cut, int slice) {
  const std::string_view name = BaseName(node);
  if (name == "unflatten") {
    const int64_t index = cut.dim - WrappedDim(node.arguments[1].constant.toInt(), input_dims);
    const Argument& sizes = node.arguments[2];
    const int64_t count = sizes.kind == Argument::kList ? std::ssize(sizes.items)
                                                        : std::ssize(sizes.constant.toIntVector());
    if (index >= 0 && index < count) ReplaceSize(node.arguments[2], index, cut.Length(slice));
  } else if (name.ends_with("view") || name == "reshape") {
    // A slice may have other strides than the whole.
    ReplaceCall(node, "aten::reshape", node.arguments);
    ReplaceSize(node.arguments[1], cut.dim, cut.Length(slice));
  }
}

// A sharding is a pattern that repeats along the row-major order. It survives a view if one dim of
// the result holds the whole pattern, and spans no more elements than the sharded dim did.
MaybeRule View(const RuleContext& context, const Cut& cut) {
  const std::string& overload = context.node.op.schema().overload_name();
  if (overload == "dtype" || (BaseName(context.node) == "squeeze" && overload.empty()))
    return std::nullopt;
  const at::IntArrayRef to = context.Shape(context.result());
  const int64_t inner = Inner(context.Shape(context[0]), cut.dim);
  const int64_t period = cut.borders.back() * inner;
  for (int64_t dim = 0; dim < std::ssize(to); ++dim) {
    const int64_t step = Inner(to, dim);
    const int64_t span = step * to[dim];
    if (step == 0 || step >= period || period % step != 0 || span % period != 0 ||
        span > cut.size() * inner)
      continue;
    Cut result = {.dim = dim, .parts = span / period};
    for (const int64_t border : cut.borders) {
      if (border * inner % step == 0) result.borders.push_back(border * inner / step);
    }
    if (result.slices() == cut.slices()) {
      const int64_t dims = context.Dims(context[0]);
      return Rule{{{context[0], cut}}, result, [=](Node& node, int slice) {
                    Resize(node, dims, result, slice);
                  }};
    }
    if (context.axis == kTensorCut)
      return BadInput("splits one of the ", period / step, " heads of ", Describe(context.node));
  }
  return std::nullopt;
}

// Returns the dims along which a node works, or nothing if they are not known.
std::optional<std::set<int64_t>> WorkingDims(const RuleContext& context, int64_t dims) {
  if (context.key() == RuleKey::kLastDims || context.key() == RuleKey::kRotation)
    return NormalisedDims(context.node, dims);
  if (context.key() != RuleKey::kAlongDims && context.key() != RuleKey::kSplit) return std::nullopt;
  return NamedDims(context.node, dims);
}

std::optional<Rule> AlongDims(const RuleContext& context, ValueId leader, const Cut& cut) {
  const std::string_view name = BaseName(context.node);
  const int64_t dims = context.Dims(leader);
  const std::optional<std::set<int64_t>> working = WorkingDims(context, dims);
  if (!working) return std::nullopt;
  Rule rule;
  for (const ValueId value : ValuesOf(context.node.arguments[0])) {
    if (!context.HasShape(value) || context.Dims(value) != dims) return std::nullopt;
    rule.needs[value] = cut;
  }
  if (!working->contains(cut.dim)) {
    // Rotation's tables have the last two dims of its input.
    if (context.key() == RuleKey::kRotation && cut.dim == dims - 2) return std::nullopt;
    const int64_t gone = context.Dims(context.result()) == dims
                             ? 0
                             : std::distance(working->begin(), working->lower_bound(cut.dim));
    rule.result = cut.At(cut.dim - gone);
    return rule;
  }
  if (cut.is_of_tokens && name != "sum") return std::nullopt;
  if (name == "mean") rule.averaged = cut;
  if (name == "mean" || name == "sum") return rule;
  const auto is_a_part = [&](ValueId result) {
    return context.Shape(result)[cut.dim] == cut.borders.back();
  };
  if (context.key() != RuleKey::kSplit || !std::ranges::all_of(context.node.results, is_a_part))
    return std::nullopt;
  rule.result = Cut{cut.dim, cut.borders};
  rule.patch = [=](Node& node, int) {
    ReplaceCall(node, "aten::chunk",
                {node.arguments[0], Argument::Constant(cut.parts), Argument::Constant(cut.dim)});
  };
  return rule;
}

}  // namespace

MaybeRule ShapeRule(const RuleContext& context) {
  const std::vector<ValueId> firsts = ValuesOf(context.node.arguments[0]);
  const auto leader =
      std::ranges::find_if(firsts, [&](ValueId id) { return context.cuts.contains(id); });
  if (leader == firsts.end()) return std::nullopt;
  const Cut& cut = context.cuts.at(*leader);
  if (context.key() == RuleKey::kView) return View(context, cut);
  if (context.key() == RuleKey::kPermutation)
    return Rule{{{context[0], cut}},
                cut.At(PermutedDim(context.node, context.Dims(context[0]), cut.dim))};
  if (context.key() == RuleKey::kExpand) {
    const Cut result = cut.At(cut.dim + context.Dims(context.result()) - context.Dims(context[0]));
    return Rule{{{context[0], cut}}, result, [=](Node& node, int) {
                  ReplaceSize(node.arguments[1], result.dim, -1);
                }};
  }
  return AlongDims(context, *leader, cut);
}

}  // namespace lockstep
