#include "worker/engine/graph/shapes.h"

#include <ATen/ops/empty.h>

#include <set>

namespace lockstep {
namespace {

std::vector<int64_t> WindowedShape(const Node& node, const at::Tensor& input,
                                   const at::Tensor& weight) {
  std::vector<int64_t> shape = input.sizes().vec();
  if (weight.defined()) {
    const int64_t channels = weight.size(1) * SettingAt(node, "groups", 0).value();
    TORCH_CHECK(input.dim() == weight.dim() && shape[1] == channels, "it takes ", weight.dim(),
                " dims with ", channels, " channels, not ", input.sizes());
    shape[1] = weight.size(0);
  }
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    const int64_t kernel =
        weight.defined() ? weight.size(dim) : SettingAt(node, "kernel_size", dim - 2).value();
    const int64_t padded = shape[dim] + 2 * SettingAt(node, "padding", dim - 2).value();
    TORCH_CHECK(padded >= kernel, "its kernel of ", kernel, " is larger than its input, ",
                input.sizes());
    shape[dim] = (padded - kernel) / SettingAt(node, "stride", dim - 2).value_or(kernel) + 1;
  }
  return shape;
}

// LibTorch alone has no meta kernels for these, or none that checks what we need.
std::optional<std::vector<int64_t>> ShapeByRule(const Node& node,
                                                const std::vector<at::Tensor>& reads) {
  static const std::set<std::string_view> kKeepShape = {
      "attention", "dropout",  "gather_tiles", "layer_norm",     "push_queue",
      "relu",      "rms_norm", "rotate",       "sinkhorn_codes", "sinkhorn_step",
      "unit_rows", "watch",    "with_queue"};
  const std::string_view name = BaseName(node);
  if (kKeepShape.contains(name)) return reads[0].sizes().vec();
  if (name == "grad") return reads[1].sizes().vec();
  if (name.starts_with("conv")) return WindowedShape(node, reads[0], reads[1]);
  if (name.starts_with("max_pool") || name.starts_with("avg_pool"))
    return WindowedShape(node, reads[0], {});
  if (name == "barlow_twins" || name == "simclr" || name == "swav") return std::vector<int64_t>();
  if (name == "group_norm" || name == "batch_norm") {
    TORCH_CHECK(reads[0].size(1) == reads[1].numel(), "it takes ", reads[1].numel(),
                " channels, not ", reads[0].sizes());
    return reads[0].sizes().vec();
  }
  if (name == "embedding") {
    std::vector<int64_t> shape = reads[1].sizes().vec();
    shape.push_back(reads[0].size(1));
    return shape;
  }
  if (name != "cross_entropy_loss" && name != "mse_loss") return std::nullopt;
  const at::Tensor wanted = name == "mse_loss" ? reads[0] : reads[0].select(1, 0);
  TORCH_CHECK(wanted.sizes() == reads[1].sizes(), "an output of ", reads[0].sizes(),
              " needs a target of ", wanted.sizes(), ", not ", reads[1].sizes());
  return std::vector<int64_t>();
}

}  // namespace

at::Tensor Meta(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty(shape, at::TensorOptions(dtype).device(at::kMeta));
}

void InferShapes(const Node& node, Values& values) {
  if (BaseName(node) == "causal_mask") return;
  std::vector<at::Tensor> reads;
  for (const ValueId value : ValuesOf(node)) {
    if (values[value].isTensor()) reads.push_back(values[value].toTensor());
  }
  try {
    if (const auto shape = ShapeByRule(node, reads)) {
      values[node.results[0]] = Meta(*shape, reads[0].scalar_type());
    } else {
      Call(node, 0, {.device = at::kMeta, .training = false}, values);
    }
  } catch (const c10::Error& error) {
    throw std::invalid_argument(Describe(node) + ": " + error.what_without_backtrace());
  }
}

std::optional<std::vector<int64_t>> ConstantInts(const Argument* argument) {
  if (argument == nullptr) return std::nullopt;
  if (argument->constant.isInt()) return std::vector{argument->constant.toInt()};
  if (argument->kind == Argument::kConstant && argument->constant.isIntList())
    return argument->constant.toIntVector();
  if (argument->kind != Argument::kList) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const Argument& item : argument->items) {
    if (!item.constant.isInt()) return std::nullopt;
    numbers.push_back(item.constant.toInt());
  }
  return numbers;
}

std::optional<int64_t> SettingAt(const Node& node, std::string_view name, int64_t spatial_dim) {
  const std::optional<std::vector<int64_t>> list = ConstantInts(FindArgument(node, name));
  if (!list || list->empty()) return std::nullopt;
  return list->at(list->size() == 1 ? 0 : spatial_dim);
}

}  // namespace lockstep
