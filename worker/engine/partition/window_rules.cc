#include <limits>

#include "common/status.h"
#include "worker/engine/partition/rule.h"

namespace lockstep {
namespace {

// A kernel that slides along the sharded dim.
struct Window {
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
};

absl::Status CheckHalo(const RuleContext& context, const Cut& cut, int64_t halo) {
  const int64_t narrowest = cut.Length(cut.slices() - 1);
  if (halo <= narrowest) return absl::OkStatus();
  return BadInput("leaves a slab of ", narrowest, ", narrower than the halo of ", halo, " that ",
                  Describe(context.node), " needs");
}

absl::Status CheckWindow(const RuleContext& context, const Cut& cut, const Window& window) {
  const bool is_odd = window.kernel % 2 == 1;
  if (window.dilation != 1 || window.padding != (is_odd ? window.kernel / 2 : 0) ||
      (!is_odd && window.stride % window.kernel != 0)) {
    return BadInput("cuts the input of ", Describe(context.node), ", which has the kernel ",
                    window.kernel, ", stride ", window.stride, ", padding ", window.padding,
                    " and dilation ", window.dilation,
                    " there. That needs dilation 1, and an odd kernel k with padding k/2, or an "
                    "even one with no padding and a ",
                    "stride that is a multiple of it");
  }
  for (int slab = 0; slab < cut.slices(); ++slab) {
    if (cut.Length(slab) % window.stride == 0) continue;
    return BadInput("leaves a slab of ", cut.Length(slab), ", which the stride ", window.stride,
                    " of ", Describe(context.node), " does not divide");
  }
  return CheckHalo(context, cut, window.padding);
}

// Runs a window on slabs, which take halos from their neighbours in place of padding.
Rule Slide(const RuleContext& context, const Cut& cut, const Window& window,
           const std::vector<int64_t>& paddings, double fill) {
  Rule rule = {{{context[0], cut}}, Cut{cut.dim, cut.borders}};
  for (int64_t& border : rule.result->borders) border /= window.stride;
  if (window.padding == cut.overlap) return rule;
  rule.halo =
      Move{.kind = Move::kExtend, .cut = {cut.dim, cut.borders, 1, window.padding}, .fill = fill};
  rule.patch = [=](Node& node, int) {
    if (!node.op.schema().overload_name().empty())
      ReplaceCall(node, node.op.schema().name(), node.arguments);
    Argument& padding = *FindArgument(node, "padding") = Argument::Constant(paddings);
    ReplaceSize(padding, cut.dim - 2, 0);
  };
  return rule;
}

// Lists the padding of each spatial dim, which a convolution may also spell "same" or "valid".
// Returns an empty list if the padding is not symmetric.
std::vector<int64_t> Paddings(const RuleContext& context) {
  const c10::IValue& word = FindArgument(context.node, "padding")->constant;
  std::vector<int64_t> paddings;
  for (int64_t dim = 2; dim < context.Dims(context[0]); ++dim) {
    const int64_t reach = word == "same" ? SettingAt(context.node, "dilation", dim - 2).value() *
                                               (context.Shape(context[1])[dim] - 1)
                                         : 0;
    if (reach % 2 != 0) return {};
    paddings.push_back(SettingAt(context.node, "padding", dim - 2).value_or(reach / 2));
  }
  return paddings;
}

// A weight that is sharded by its inputs has no bias here, as Decompose has taken that out.
MaybeRule Convolution(const RuleContext& context) {
  const Cut* cut = context.CutOf(context[0]);
  if (context.Dims(context[0]) != context.Dims(context[1])) return std::nullopt;
  if (const Cut* weight = context.CutOf(context[1])) {
    if (weight->dim > 1 || SettingAt(context.node, "groups", 0) != 1) return std::nullopt;
    if (weight->dim == 1) return Rule{{{context[0], *weight}, {context[1], *weight}}};
    return Rule{{{context[1], *weight}, {context[2], *weight}}, weight->At(1)};
  }
  const std::vector<int64_t> paddings = Paddings(context);
  if (cut == nullptr || cut->dim < 2 || cut->parts > 1 || paddings.empty()) return std::nullopt;
  const int64_t at = cut->dim - 2;
  const Window window = {context.Shape(context[1])[cut->dim],
                         SettingAt(context.node, "stride", at).value(), paddings[at] + cut->overlap,
                         SettingAt(context.node, "dilation", at).value()};
  RETURN_IF_ERROR(CheckWindow(context, *cut, window));
  return Slide(context, *cut, window, paddings, 0);
}

std::optional<Rule> Pooling(const RuleContext& context, const Cut& cut) {
  const std::string_view name = BaseName(context.node);
  // The name ends in the number of dims that it pools.
  if (context.Dims(context[0]) != 2 + name.end()[-2] - '0') return std::nullopt;
  if (cut.dim < 2) return Rule{{{context[0], cut}}, cut};
  if (context.key() == RuleKey::kAdaptivePooling) {
    if (context.Shape(context.result())[cut.dim] != 1) return std::nullopt;
    return Rule{.needs = {{context[0], cut}}, .averaged = cut};
  }
  const int64_t at = cut.dim - 2;
  const int64_t kernel = SettingAt(context.node, "kernel_size", at).value();
  const std::vector<int64_t> paddings = Paddings(context);
  const Window window = {kernel, SettingAt(context.node, "stride", at).value_or(kernel),
                         paddings[at], SettingAt(context.node, "dilation", at).value_or(1)};
  const bool is_max = context.key() == RuleKey::kMaxPooling;
  const bool counts_fill = is_max || window.padding == 0 ||
                           FindArgument(context.node, "count_include_pad")->constant == true;
  if (cut.parts > 1 || !counts_fill || FindArgument(context.node, "ceil_mode")->constant != false ||
      !CheckWindow(context, cut, window).ok()) {
    return std::nullopt;
  }
  return Slide(context, cut, window, paddings,
               is_max ? -std::numeric_limits<double>::infinity() : 0);
}

// Padding along the sharded dim becomes the halo of the convolution that follows it.
MaybeRule Padding(const RuleContext& context, const Cut& cut) {
  const std::optional<std::vector<int64_t>> amounts = ConstantInts(&context.node.arguments[1]);
  if (!amounts) return std::nullopt;
  const size_t at = 2 * (context.Dims(context[0]) - 1 - cut.dim);
  if (at >= amounts->size() || ((*amounts)[at] == 0 && (*amounts)[at + 1] == 0))
    return Rule{{{context[0], cut}}, cut};
  const int64_t halo = (*amounts)[at];
  const Argument* mode = FindArgument(context.node, "mode");
  const bool wraps = mode != nullptr && mode->constant == "circular";
  const Node* next = context.only_reader;
  if (halo < 0 || halo != (*amounts)[at + 1] || cut.parts > 1 || cut.dim < 2 || next == nullptr ||
      next->op.traits().partition != RuleKey::kConvolution ||
      next->arguments[0].value != context.result() ||
      SettingAt(*next, "padding", cut.dim - 2) != 0 ||
      (mode != nullptr && !wraps && mode->constant != "constant")) {
    return std::nullopt;
  }
  RETURN_IF_ERROR(CheckHalo(context, cut, halo));
  const Cut extended = {cut.dim, cut.borders, 1, halo};
  const c10::IValue& fill = FindArgument(context.node, "value")->constant;
  const auto patch = [=](Node& node, int) {
    for (const size_t index : {at, at + 1}) ReplaceSize(node.arguments[1], index, 0);
  };
  return Rule{
      {{context[0], cut}},
      extended,
      patch,
      {},
      Move{Move::kExtend, extended, wraps, fill.isScalar() ? fill.toScalar().toDouble() : 0}};
}

}  // namespace

MaybeRule WindowRule(const RuleContext& context) {
  if (!context.HasShape(context[0])) return std::nullopt;
  if (context.key() == RuleKey::kConvolution) return Convolution(context);
  const Cut* cut = context.CutOf(context[0]);
  if (cut == nullptr) return std::nullopt;
  switch (context.key()) {
    case RuleKey::kMoments:
      return Rule{{{context[0], *cut}}, cut->dim == 1 ? std::optional(cut->At(2)) : std::nullopt};
    case RuleKey::kPadding:
      return Padding(context, *cut);
    case RuleKey::kMaxPooling:
    case RuleKey::kAveragePooling:
    case RuleKey::kAdaptivePooling:
      return Pooling(context, *cut);
    default:
      return std::nullopt;
  }
}

}  // namespace lockstep
