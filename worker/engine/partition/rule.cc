#include "worker/engine/partition/rule.h"

#include <ATen/core/Reduction.h>

#include <set>

#include "worker/engine/graph/shapes.h"

namespace lockstep {
namespace {

using Names = std::set<std::string_view>;

// Beside those that LibTorch tags as pointwise.
const Names kPointwise = {"alias",       "broadcast_tensors",
                          "clone",       "contiguous",
                          "copy",        "detach",
                          "dropout",     "elu",
                          "full_like",   "gelu",
                          "hardsigmoid", "hardswish",
                          "hardtanh",    "leaky_relu",
                          "masked_fill", "mish",
                          "ones_like",   "relu6",
                          "silu",        "softplus",
                          "square",      "swiglu",
                          "to",          "type_as",
                          "watch",       "where",
                          "zeros_like"};
const Names kElementLosses = {
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss", "l1_loss", "mse_loss",
    "smooth_l1_loss"};
const Names kClassLosses = {"cross_entropy_loss", "nll_loss", "nll_loss2d", "nll_loss_nd"};

// All arguments follow the first cut one, with their dims aligned from the last as in broadcasting.
std::optional<Rule> Pointwise(const Site& site, int64_t dims) {
  const std::vector<ValueId> reads = ValuesOf(site.node);
  const ValueId leader =
      *std::ranges::find_if(reads, [&](ValueId id) { return site.cuts.contains(id); });
  const Cut& cut = site.cuts.at(leader);
  const int64_t from_end = site.Dims(leader) - cut.dim;
  Rule rule = {.needs = {}, .result = cut.At(dims - from_end)};
  for (const ValueId value : reads) {
    if (!site.HasShape(value)) continue;
    const int64_t dim = site.Dims(value) - from_end;
    if (dim >= 0 && site.Shape(value)[dim] == cut.size()) rule.needs[value] = cut.At(dim);
  }
  return rule;
}

std::optional<Rule> Loss(const Site& site) {
  const std::optional<int64_t> reduction = SettingAt(site.node, "reduction", 0);
  const Cut* cut = site.CutOf(site[0]);
  if (cut == nullptr || !reduction) return std::nullopt;
  if (kElementLosses.contains(BaseName(site.node))) {
    std::optional<Rule> rule = Pointwise(site, site.Dims(site[0]));
    if (reduction == at::Reduction::Mean) rule->averaged = *cut;
    if (reduction != at::Reduction::None) rule->result.reset();
    return rule;
  }
  // The targets lack dim 1, the classes.
  if (reduction != at::Reduction::Sum || cut->dim == 1 || site.Dims(site[1]) == site.Dims(site[0]))
    return std::nullopt;
  return Rule{.needs = {{site[0], *cut}, {site[1], cut->At(std::max<int64_t>(cut->dim - 1, 0))}}};
}

}  // namespace

MaybeRule FindRule(const Site& site) {
  if (site.node.results.empty() || !site.HasShape(site.result())) return std::nullopt;
  const std::string_view name = BaseName(site.node);
  if (kElementLosses.contains(name) || kClassLosses.contains(name)) return Loss(site);
  const bool finds_indices = name == "where" && site.node.arguments.size() == 1;
  if (!finds_indices && (kPointwise.contains(name) || site.node.op.hasTag(at::Tag::pointwise))) {
    return Pointwise(site, site.Dims(site.result()));
  }
  for (const auto find : {ProductRule, WindowRule, ShapeRule}) {
    MaybeRule rule = find(site);
    if (!rule.ok() || *rule) return rule;
  }
  return std::nullopt;
}

void SetItem(Argument& list, size_t index, int64_t value) {
  if (list.kind != Argument::kList) {
    const std::vector<int64_t> numbers = list.constant.toIntVector();
    list = Argument::List({});
    for (const int64_t number : numbers) list.items.push_back(Argument::Constant(number));
  }
  list.items.at(index) = Argument::Constant(value);
}

void Recast(Node& node, std::string_view op, std::vector<Argument> arguments) {
  Node other = MakeNode(op, std::move(arguments)).value();
  node.op = other.op;
  node.arguments = std::move(other.arguments);
}

}  // namespace lockstep
