#include "common/status.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {
namespace {

// A row cut has no bias here, as Decompose has taken that out.
std::optional<Rule> Linear(const Site& site) {
  const int64_t last = site.Dims(site[0]) - 1;
  const Cut* weight = site.CutOf(site[1]);
  const Cut* input = site.CutOf(site[0]);
  if (weight == nullptr) {
    if (input == nullptr || input->dim == last) return std::nullopt;
    return Rule{{{site[0], *input}}, *input};
  }
  if (weight->dim == 1) return Rule{{{site[0], weight->At(last)}, {site[1], *weight}}};
  return Rule{{{site[1], *weight}, {site[2], *weight}}, weight->At(last)};
}

std::optional<Rule> BatchedProduct(const Site& site) {
  const Cut& cut = site.cuts.begin()->second;
  const int64_t dims = site.Dims(site.result());
  Rule rule = {.needs = {}, .result = cut};
  for (const ValueId value : {site[0], site[1]}) {
    if (site.Dims(value) != dims || cut.dim >= dims - 2) return std::nullopt;
    if (site.Shape(value)[cut.dim] == cut.size()) rule.needs[value] = cut;
  }
  return rule;
}

std::optional<Rule> Embedding(const Site& site) {
  const Cut* table = site.CutOf(site[0]);
  if (table == nullptr) return Rule{site.cuts, site.cuts.at(site[1])};
  if (table->dim == 1) return Rule{{{site[0], *table}}, table->At(site.Dims(site[1]))};
  if (table->parts > 1 || site.node.arguments[3].constant != false) return std::nullopt;
  const auto patch = [cut = *table](Node& node, int slice) {
    Recast(node, "lockstep::embedding_slice",
           {node.arguments[0], node.arguments[1], node.arguments[2],
            Argument::Constant(cut.borders[slice])});
  };
  return Rule{{{site[0], *table}}, {}, patch};
}

// Cut by heads. Keys and values may have fewer than queries.
MaybeRule Attention(const Site& site) {
  const int64_t dim = site.Dims(site[0]) - 3;
  const Cut* cut = site.CutOf(site[0]);
  if (cut == nullptr || cut->dim != dim || cut->parts > 1) return std::nullopt;
  Rule rule = {{{site[0], *cut}}, *cut};
  for (const ValueId value : {site[1], site[2]}) {
    if (site.Dims(value) != site.Dims(site[0])) return std::nullopt;
    const int64_t heads = site.Shape(value)[dim];
    if (heads == 1) continue;
    Cut& need = rule.needs[value] = *cut;
    for (int64_t& border : need.borders) {
      if (border * heads % cut->size() != 0)
        return BadInput("splits one of the ", heads, " key/value heads of ", Describe(site.node));
      border = border * heads / cut->size();
    }
  }
  if (const ValueId mask = site[3];
      site.HasShape(mask) && site.Dims(mask) >= 3 && site.Shape(mask).end()[-3] > 1) {
    rule.needs[mask] = cut->At(site.Dims(mask) - 3);
  }
  return rule;
}

std::optional<Rule> ClassStatistics(const Site& site) {
  const Cut* classes = site.CutOf(site[0]);
  if (classes == nullptr || classes->dim != 1 || classes->parts > 1) return std::nullopt;
  const auto patch = [cut = *classes](Node& node, int slice) {
    node.arguments[2] = Argument::Constant(cut.borders[slice]);
  };
  return Rule{{{site[0], *classes}}, Cut::Evenly(0, classes->slices(), classes->slices()), patch};
}

}  // namespace

MaybeRule ProductRule(const Site& site) {
  const std::string_view name = BaseName(site.node);
  if (site.node.arguments.size() < 2 || !site.HasShape(site[0]) || !site.HasShape(site[1]))
    return std::nullopt;
  if (name == "linear") return Linear(site);
  if (name == "matmul" || name == "bmm") return BatchedProduct(site);
  if (name == "embedding") return Embedding(site);
  if (name == "attention") return Attention(site);
  if (name == "class_statistics") return ClassStatistics(site);
  return std::nullopt;
}

}  // namespace lockstep
