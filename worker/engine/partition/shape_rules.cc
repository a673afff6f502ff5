#include <algorithm>
#include <numeric>
#include <set>

#include "common/status.h"
#include "worker/engine/graph/shapes.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {
namespace {

using Names = std::set<std::string_view>;

const Names kViews = {"_unsafe_view", "flatten",   "reshape", "squeeze",
                      "unflatten",    "unsqueeze", "view"};
const Names kSplits = {"chunk", "split", "split_with_sizes"};
// They work along their `dim` or `dims`, and treat every index of the other dims alike.
const Names kAlongDims = {
    "_log_softmax", "_safe_softmax", "_softmax", "amax",   "amin",
    "cat",          "chunk",         "cumsum",   "flip",   "linalg_vector_norm",
    "log_softmax",  "logsumexp",     "mean",     "narrow", "roll",
    "select",       "slice",         "softmax",  "split",  "split_with_sizes",
    "sum",          "unbind",        "var"};

int64_t Inner(at::IntArrayRef shape, int64_t dim) {
  return c10::multiply_integers(shape.slice(dim + 1));
}

int64_t Wrapped(int64_t dim, int64_t dims) { return dim < 0 ? dim + dims : dim; }

void Resize(Node& node, int64_t input_dims, const Cut& cut, int slice) {
  const std::string_view name = BaseName(node);
  if (name == "unflatten") {
    const int64_t index = cut.dim - Wrapped(node.arguments[1].constant.toInt(), input_dims);
    const Argument& sizes = node.arguments[2];
    const int64_t count = sizes.kind == Argument::kList ? std::ssize(sizes.items)
                                                        : std::ssize(sizes.constant.toIntVector());
    if (index >= 0 && index < count) SetItem(node.arguments[2], index, cut.Length(slice));
  } else if (name.ends_with("view") || name == "reshape") {
    // A slice may have other strides than the whole.
    Recast(node, "aten::reshape", node.arguments);
    SetItem(node.arguments[1], cut.dim, cut.Length(slice));
  }
}

// A cut is a pattern that repeats along the row-major order. It survives a view if one dim of the
// result holds the pattern, and reaches no further out than the cut dim did.
MaybeRule View(const Site& site, const Cut& cut) {
  const std::string& overload = site.node.op.schema().overload_name();
  if (overload == "dtype" || (BaseName(site.node) == "squeeze" && overload.empty()))
    return std::nullopt;
  const at::IntArrayRef to = site.Shape(site.result());
  const int64_t inner = Inner(site.Shape(site[0]), cut.dim);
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
      const int64_t dims = site.Dims(site[0]);
      return Rule{{{site[0], cut}}, result, [=](Node& node, int slice) {
                    Resize(node, dims, result, slice);
                  }};
    }
    if (site.axis == kTensorCut)
      return BadInput("splits one of the ", period / step, " heads of ", Describe(site.node));
  }
  return std::nullopt;
}

std::optional<Rule> Permutation(const Site& site, const Cut& cut) {
  const int64_t dims = site.Dims(site[0]);
  std::vector<int64_t> order(dims);
  std::iota(order.begin(), order.end(), 0);
  const auto wrapped = [&](const char* name) {
    return Wrapped(SettingAt(site.node, name, 0).value(), dims);
  };
  if (BaseName(site.node) == "t") std::ranges::reverse(order);
  if (BaseName(site.node) == "transpose") std::swap(order[wrapped("dim0")], order[wrapped("dim1")]);
  if (BaseName(site.node) == "permute") order = ConstantInts(&site.node.arguments[1]).value();
  const auto place =
      std::ranges::find(order, cut.dim, [&](int64_t dim) { return Wrapped(dim, dims); });
  return Rule{{{site[0], cut}}, cut.At(place - order.begin())};
}

// The dims along which a node works; nothing if they are not known.
std::optional<std::set<int64_t>> WorkingDims(const Site& site, int64_t dims) {
  const std::string_view name = BaseName(site.node);
  std::vector<int64_t> listed;
  if (name == "layer_norm" || name == "rms_norm" || name == "rotate") {
    const auto shape = ConstantInts(FindArgument(site.node, "normalized_shape"));
    listed.resize(shape ? shape->size() : 1);
    std::iota(listed.begin(), listed.end(), -std::ssize(listed));
  } else if (!kAlongDims.contains(name)) {
    return std::nullopt;
  } else if (const Argument* given = FindArgument(
                 site.node, FindArgument(site.node, "dim") != nullptr ? "dim" : "dims")) {
    listed = ConstantInts(given).value_or(listed);
  }
  std::set<int64_t> working;
  for (int64_t dim = 0; dim < dims && listed.empty(); ++dim) working.insert(dim);
  for (const int64_t dim : listed) working.insert(Wrapped(dim, dims));
  return working;
}

std::optional<Rule> AlongDims(const Site& site, ValueId leader, const Cut& cut) {
  const std::string_view name = BaseName(site.node);
  const int64_t dims = site.Dims(leader);
  const std::optional<std::set<int64_t>> working = WorkingDims(site, dims);
  if (!working) return std::nullopt;
  Rule rule;
  for (const ValueId value : ValuesOf(site.node.arguments[0])) {
    if (!site.HasShape(value) || site.Dims(value) != dims) return std::nullopt;
    rule.needs[value] = cut;
  }
  if (!working->contains(cut.dim)) {
    // Rotation's tables have the last two dims of its input.
    if (name == "rotate" && cut.dim == dims - 2) return std::nullopt;
    const int64_t gone = site.Dims(site.result()) == dims
                             ? 0
                             : std::distance(working->begin(), working->lower_bound(cut.dim));
    rule.result = cut.At(cut.dim - gone);
    return rule;
  }
  if (name == "mean") rule.averaged = cut;
  if (name == "mean" || name == "sum") return rule;
  const auto is_a_part = [&](ValueId result) {
    return site.Shape(result)[cut.dim] == cut.borders.back();
  };
  if (!kSplits.contains(name) || !std::ranges::all_of(site.node.results, is_a_part))
    return std::nullopt;
  rule.result = Cut{cut.dim, cut.borders};
  rule.patch = [=](Node& node, int) {
    Recast(node, "aten::chunk",
           {node.arguments[0], Argument::Constant(cut.parts), Argument::Constant(cut.dim)});
  };
  return rule;
}

}  // namespace

MaybeRule ShapeRule(const Site& site) {
  const std::string_view name = BaseName(site.node);
  const std::vector<ValueId> firsts = ValuesOf(site.node.arguments[0]);
  const auto leader =
      std::ranges::find_if(firsts, [&](ValueId id) { return site.cuts.contains(id); });
  if (leader == firsts.end()) return std::nullopt;
  const Cut& cut = site.cuts.at(*leader);
  if (kViews.contains(name)) return View(site, cut);
  if (name == "t" || name == "transpose" || name == "permute") return Permutation(site, cut);
  if (name == "expand") {
    const Cut result = cut.At(cut.dim + site.Dims(site.result()) - site.Dims(site[0]));
    return Rule{{{site[0], cut}}, result, [=](Node& node, int) {
                  SetItem(node.arguments[1], result.dim, -1);
                }};
  }
  return AlongDims(site, *leader, cut);
}

}  // namespace lockstep
