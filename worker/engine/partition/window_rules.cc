#include <limits>

#include "common/status.h"
#include "worker/engine/graph/shapes.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {
namespace {

bool IsConvolution(const Node& node) {
  const std::string_view name = BaseName(node);
  return name == "conv1d" || name == "conv2d" || name == "conv3d";
}

// A kernel that slides along the cut dim.
struct Window {
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
};

absl::Status CheckHalo(const Site& site, const Cut& cut, int64_t halo) {
  const int64_t narrowest = cut.Length(cut.slices() - 1);
  if (halo <= narrowest) return absl::OkStatus();
  return BadInput("leaves a slab of ", narrowest, ", narrower than the halo of ", halo, " that ",
                  Describe(site.node), " needs");
}

absl::Status CheckWindow(const Site& site, const Cut& cut, const Window& window) {
  const bool is_odd = window.kernel % 2 == 1;
  if (window.dilation != 1 || window.padding != (is_odd ? window.kernel / 2 : 0) ||
      (!is_odd && window.stride % window.kernel != 0)) {
    return BadInput("cuts the input of ", Describe(site.node), ", which has the kernel ",
                    window.kernel, ", stride ", window.stride, ", padding ", window.padding,
                    " and dilation ", window.dilation,
                    " there. That needs dilation 1, and an odd kernel k with padding k/2, or an "
                    "even one with no padding and a ",
                    "stride that is a multiple of it");
  }
  for (int slab = 0; slab < cut.slices(); ++slab) {
    if (cut.Length(slab) % window.stride == 0) continue;
    return BadInput("leaves a slab of ", cut.Length(slab), ", which the stride ", window.stride,
                    " of ", Describe(site.node), " does not divide");
  }
  return CheckHalo(site, cut, window.padding);
}

// The padding of the cut dim comes from the neighbours instead.
Rule Slide(const Site& site, const Cut& cut, const Window& window,
           const std::vector<int64_t>& paddings, double fill) {
  Rule rule = {{{site[0], cut}}, Cut{cut.dim, cut.borders}};
  for (int64_t& border : rule.result->borders) border /= window.stride;
  if (window.padding == cut.overlap) return rule;
  rule.halo =
      Move{.kind = Move::kExtend, .cut = {cut.dim, cut.borders, 1, window.padding}, .fill = fill};
  rule.patch = [=](Node& node, int) {
    if (!node.op.schema().overload_name().empty())
      Recast(node, node.op.schema().name(), node.arguments);
    Argument& padding = *FindArgument(node, "padding") = Argument::Constant(paddings);
    SetItem(padding, cut.dim - 2, 0);
  };
  return rule;
}

// By spatial dim. A convolution may spell it "same" or "valid".
std::vector<int64_t> Paddings(const Site& site) {
  const c10::IValue& word = FindArgument(site.node, "padding")->constant;
  std::vector<int64_t> paddings;
  for (int64_t dim = 2; dim < site.Dims(site[0]); ++dim) {
    const int64_t reach = word == "same" ? SettingAt(site.node, "dilation", dim - 2).value() *
                                               (site.Shape(site[1])[dim] - 1)
                                         : 0;
    if (reach % 2 != 0) return {};
    paddings.push_back(SettingAt(site.node, "padding", dim - 2).value_or(reach / 2));
  }
  return paddings;
}

// A row cut has no bias here, as Decompose has taken that out.
MaybeRule Convolution(const Site& site) {
  const Cut* cut = site.CutOf(site[0]);
  if (site.Dims(site[0]) != site.Dims(site[1])) return std::nullopt;
  if (const Cut* weight = site.CutOf(site[1])) {
    if (weight->dim > 1 || SettingAt(site.node, "groups", 0) != 1) return std::nullopt;
    if (weight->dim == 1) return Rule{{{site[0], *weight}, {site[1], *weight}}};
    return Rule{{{site[1], *weight}, {site[2], *weight}}, weight->At(1)};
  }
  const std::vector<int64_t> paddings = Paddings(site);
  if (cut == nullptr || cut->dim < 2 || cut->parts > 1 || paddings.empty()) return std::nullopt;
  const int64_t at = cut->dim - 2;
  const Window window = {site.Shape(site[1])[cut->dim], SettingAt(site.node, "stride", at).value(),
                         paddings[at] + cut->overlap, SettingAt(site.node, "dilation", at).value()};
  RETURN_IF_ERROR(CheckWindow(site, *cut, window));
  return Slide(site, *cut, window, paddings, 0);
}

std::optional<Rule> Pooling(const Site& site, const Cut& cut) {
  const std::string_view name = BaseName(site.node);
  // The name ends in the number of dims that it pools.
  if (name.ends_with("indices") || site.Dims(site[0]) != 2 + name.end()[-2] - '0')
    return std::nullopt;
  if (cut.dim < 2) return Rule{{{site[0], cut}}, cut};
  if (name.starts_with("adaptive")) {
    if (site.Shape(site.result())[cut.dim] != 1) return std::nullopt;
    return Rule{.needs = {{site[0], cut}}, .averaged = cut};
  }
  const int64_t at = cut.dim - 2;
  const int64_t kernel = SettingAt(site.node, "kernel_size", at).value();
  const std::vector<int64_t> paddings = Paddings(site);
  const Window window = {kernel, SettingAt(site.node, "stride", at).value_or(kernel), paddings[at],
                         SettingAt(site.node, "dilation", at).value_or(1)};
  const bool is_max = name.starts_with("max");
  const bool counts_fill = is_max || window.padding == 0 ||
                           FindArgument(site.node, "count_include_pad")->constant == true;
  if (cut.parts > 1 || !counts_fill || FindArgument(site.node, "ceil_mode")->constant != false ||
      !CheckWindow(site, cut, window).ok()) {
    return std::nullopt;
  }
  return Slide(site, cut, window, paddings, is_max ? -std::numeric_limits<double>::infinity() : 0);
}

// Along the cut dim, it becomes the halo of the convolution that follows.
MaybeRule Padding(const Site& site, const Cut& cut) {
  const std::optional<std::vector<int64_t>> amounts = ConstantInts(&site.node.arguments[1]);
  if (!amounts) return std::nullopt;
  const size_t at = 2 * (site.Dims(site[0]) - 1 - cut.dim);
  if (at >= amounts->size() || ((*amounts)[at] == 0 && (*amounts)[at + 1] == 0))
    return Rule{{{site[0], cut}}, cut};
  const int64_t halo = (*amounts)[at];
  const Argument* mode = FindArgument(site.node, "mode");
  const bool wraps = mode != nullptr && mode->constant == "circular";
  const Node* next = site.only_reader;
  if (halo < 0 || halo != (*amounts)[at + 1] || cut.parts > 1 || cut.dim < 2 || next == nullptr ||
      !IsConvolution(*next) || next->arguments[0].value != site.result() ||
      SettingAt(*next, "padding", cut.dim - 2) != 0 ||
      (mode != nullptr && !wraps && mode->constant != "constant")) {
    return std::nullopt;
  }
  RETURN_IF_ERROR(CheckHalo(site, cut, halo));
  const Cut extended = {cut.dim, cut.borders, 1, halo};
  const c10::IValue& fill = FindArgument(site.node, "value")->constant;
  const auto patch = [=](Node& node, int) {
    for (const size_t index : {at, at + 1}) SetItem(node.arguments[1], index, 0);
  };
  return Rule{
      {{site[0], cut}},
      extended,
      patch,
      {},
      Move{Move::kExtend, extended, wraps, fill.isScalar() ? fill.toScalar().toDouble() : 0}};
}

}  // namespace

MaybeRule WindowRule(const Site& site) {
  const std::string_view name = BaseName(site.node);
  if (!site.HasShape(site[0])) return std::nullopt;
  if (IsConvolution(site.node)) return Convolution(site);
  const Cut* cut = site.CutOf(site[0]);
  if (cut == nullptr) return std::nullopt;
  if (name == "moments")
    return Rule{{{site[0], *cut}}, cut->dim == 1 ? std::optional(cut->At(2)) : std::nullopt};
  if (name == "pad" || name == "constant_pad_nd") return Padding(site, *cut);
  for (const char* kind : {"max_pool", "avg_pool", "adaptive_avg_pool"}) {
    if (name.starts_with(kind)) return Pooling(site, *cut);
  }
  return std::nullopt;
}

}  // namespace lockstep
