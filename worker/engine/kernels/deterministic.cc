#include "worker/engine/kernels/deterministic.h"

#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_upsample_bicubic2d_aa.h>
#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/reflection_pad1d.h>
#include <ATen/ops/replication_pad1d.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <cmath>
#include <functional>
#include <map>
#include <string>

namespace lockstep {
namespace {

using at::Tensor;

// The arguments of a call of an operator, which can be looked up by their names in its schema.
struct Call {
  const c10::IValue& operator[](std::string_view name) const {
    return values[schema.argumentIndexWithName(name).value()];
  }
  bool NameContains(std::string_view part) const {
    return schema.name().find(part) != std::string::npos;
  }
  // The value for `dim` of a list argument, which has either one number for all dims or one for
  // each.
  int64_t At(std::string_view name, int64_t dim) const {
    const std::vector<int64_t> list = (*this)[name].toIntVector();
    return list.at(list.size() == 1 ? 0 : dim);
  }
  // The number of spatial dims, which are the last dims of the operator's tensors.
  int64_t Dims() const { return NameContains("3d") ? 3 : NameContains("2d") ? 2 : 1; }

  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> values;
};

// One spatial dim of an operator that is linear, and treats each dim separately.
struct Axis {
  Tensor Range(int64_t size) const { return at::arange(size, reals.dtype(at::kLong)); }

  int64_t dim;  // Counted among the spatial dims.
  int64_t inputs;
  int64_t outputs;
  at::TensorOptions reals;
};

// The filter taps along one axis: output o is the sum over k of weights[k][o] ×
// input[indices[k][o]]. Undefined weights are all 1.
struct Taps {
  Tensor indices;
  Tensor weights;
};

// The taps for outputs that are each the sum of the inputs [begin, end), divided by `divisor`. No
// window has more than `most` inputs.
Taps Windows(const Axis& axis, const Tensor& begin, const Tensor& end, int64_t most,
             const Tensor& divisor) {
  const Tensor indices = begin.add(axis.Range(most).unsqueeze(1));
  return {indices.clamp(0, axis.inputs - 1), indices.lt(end).to(axis.reals).div(divisor)};
}

Taps AdaptiveAverage(const Call& /*call*/, const Axis& axis) {
  const Tensor scaled = axis.Range(axis.outputs).mul(axis.inputs);
  const Tensor begin = scaled.floor_divide(axis.outputs);
  const Tensor end = scaled.add(axis.inputs + axis.outputs - 1).floor_divide(axis.outputs);
  return Windows(axis, begin, end, axis.inputs / axis.outputs + 2, end.sub(begin));
}

Taps Average(const Call& call, const Axis& axis) {
  const int64_t kernel = call.At("kernel_size", axis.dim);
  const int64_t stride =
      call["stride"].toIntVector().empty() ? kernel : call.At("stride", axis.dim);
  const int64_t padding = call.At("padding", axis.dim);
  const Tensor padded_begin = axis.Range(axis.outputs).mul(stride).sub(padding);
  const Tensor padded_end = padded_begin.add(kernel).clamp_max(axis.inputs + padding);
  const Tensor begin = padded_begin.clamp_min(0);
  const Tensor end = padded_end.clamp_max(axis.inputs);
  Tensor divisor =
      call["count_include_pad"].toBool() ? padded_end.sub(padded_begin) : end.sub(begin);
  if (const auto fixed = call["divisor_override"].toOptional<int64_t>())
    divisor.fill_(axis.dim == 0 ? *fixed : 1);
  return Windows(axis, begin, end, kernel, divisor);
}

Taps Padding(const Call& call, const Axis& axis) {
  // The list begins with the last dim.
  const int64_t at = 2 * (call.Dims() - 1 - axis.dim);
  const std::array sides = {call.At("padding", at), call.At("padding", at + 1)};
  const Tensor places = axis.Range(axis.inputs).to(at::kDouble).unsqueeze(0);
  const Tensor padded = call.NameContains("reflection") ? at::reflection_pad1d(places, sides)
                                                        : at::replication_pad1d(places, sides);
  return {padded.to(at::kLong), {}};
}

// Finds the taps by running the device's own forward kernel on probes. An output reads at most
// `most` consecutive inputs, so a comb with a 1 at every `most`-th input shows the weight of
// exactly one tap. A second comb, whose teeth have the heights 0, 1, 2 and so on, shows which tooth
// that tap has read.
Taps Interpolation(const Call& call, const Axis& axis) {
  // The scales are the last arguments.
  const auto scale = call.values[call.values.size() - call.Dims() + axis.dim].toOptional<double>();
  const bool is_cubic = call.NameContains("cubic");
  int64_t most = is_cubic ? 4 : 2;
  auto* forward =
      is_cubic ? at::_ops::upsample_bicubic2d::call : at::_ops::upsample_bilinear2d::call;
  if (call.NameContains("_aa")) {
    const int64_t shrinking = axis.inputs / std::max<int64_t>(axis.outputs - 1, 1);
    most *= std::max(shrinking, scale ? std::lround(1 / *scale) : 0) + 2;
    forward =
        is_cubic ? at::_ops::_upsample_bicubic2d_aa::call : at::_ops::_upsample_bilinear2d_aa::call;
  }
  // On a longer axis, fp32 could not tell the heights of the teeth apart.
  const at::TensorOptions reals =
      axis.inputs < 1 << 21 ? axis.reals : axis.reals.dtype(at::kDouble);
  const Tensor phases = axis.Range(most).unsqueeze(1);
  const Tensor places = axis.Range(axis.inputs);
  const Tensor combs = places.remainder(most).eq(phases).to(reals);
  const Tensor probes =
      at::cat({combs, combs.mul(places.floor_divide(most))}).view({1, 2 * most, 1, axis.inputs});
  // Some kernels merely copy their input if no size changes. The probe must take the same path as
  // the real call, so its height changes only if a size of that call does.
  const bool all_stay = call["grad_output"].toTensor().sizes() == call["input_size"].toIntVector();
  const Tensor seen = forward(probes, c10::fromIntArrayRefSlow({all_stay ? 1 : 2, axis.outputs}),
                              call["align_corners"].toBool(), {}, scale)[0]
                          .select(1, 0);
  const Tensor weights = seen.slice(0, 0, most);
  const Tensor teeth =
      seen.slice(0, most).div(weights).nan_to_num(0, 0, 0).round().clamp(0, axis.inputs);
  return {teeth.to(at::kLong).mul(most).add(phases).clamp_max(axis.inputs - 1),
          weights.to(axis.reals)};
}

// Computes the input's gradient by applying the transpose of the taps to one dim after another.
template <Taps (*kTapsOf)(const Call&, const Axis&)>
Tensor TapsBackward(const Call& call) {
  const Tensor& arriving = call["grad_output"].toTensor();
  const bool interpolates = call.NameContains("upsample");
  const std::vector<int64_t> shape =
      interpolates ? call["input_size"].toIntVector() : call["self"].toTensor().sizes().vec();
  if (arriving.numel() == 0) return at::zeros(shape, arriving.options());
  Tensor gradient = arriving.to(at::toOpMathType(arriving.scalar_type()));
  for (int64_t spatial = 0; spatial < call.Dims(); ++spatial) {
    const int64_t dim = arriving.dim() - call.Dims() + spatial;
    const Taps taps = kTapsOf(call, {spatial, shape[dim], arriving.size(dim), gradient.options()});
    const Tensor rows = gradient.movedim(dim, 0);
    std::vector<int64_t> sizes = rows.sizes().vec();
    Tensor terms = rows.reshape({sizes[0], -1});
    if (taps.weights.defined()) terms = taps.weights.unsqueeze(2).mul(terms).flatten(0, 1);
    sizes[0] = shape[dim];
    gradient = at::zeros({sizes[0], terms.size(1)}, terms.options())
                   .index_add_(0, taps.indices.flatten(), terms)
                   .view(sizes)
                   .movedim(0, dim);
  }
  return gradient.to(arriving.scalar_type()).contiguous();
}

Tensor MaxPoolBackward(const Call& call) {
  const Tensor& input = call["self"].toTensor();
  const Tensor& arriving = call["grad_output"].toTensor();
  const Tensor sums =
      at::zeros(input.sizes(), input.options().dtype(at::toOpMathType(input.scalar_type())));
  sums.flatten(-call.Dims())
      .scatter_add_(-1, call["indices"].toTensor().flatten(-call.Dims()),
                    arriving.flatten(-call.Dims()).to(sums.scalar_type()));
  return sums.to(arriving.scalar_type());
}

std::tuple<Tensor, Tensor> NllLoss2d(const Tensor& scores, const Tensor& target,
                                     const std::optional<Tensor>& class_weights, int64_t reduction,
                                     int64_t ignored) {
  const at::ScalarType wide = at::toOpMathType(scores.scalar_type());
  const Tensor is_ignored = target.eq(ignored);
  const Tensor classes = target.to(at::kLong).masked_fill(is_ignored, 0);
  Tensor weights = is_ignored.logical_not().to(wide);
  if (class_weights && class_weights->defined())
    weights = weights.mul(class_weights->take(classes));
  Tensor loss = scores.gather(1, classes.unsqueeze(1))
                    .squeeze(1)
                    .neg()
                    .mul(weights)
                    .masked_fill(is_ignored, 0);
  const Tensor total = weights.sum();
  if (reduction != at::Reduction::None) loss = loss.sum();
  if (reduction == at::Reduction::Mean) loss = loss.div(total);
  return {loss.to(scores.scalar_type()), total.to(scores.scalar_type())};
}

template <Tensor (*kKernel)(const Call&)>
void Boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  Tensor result = kKernel({op.schema(), torch::jit::last(*stack, count)});
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(result));
}

template <Tensor (*kKernel)(const Call&)>
void Replace(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<Boxed<kKernel>>());
}

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void InstallDeterministicKernels(c10::DispatchKey key) {
  // LibTorch warns whenever a kernel replaces another.
  NoWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  // Kernels stay registered only while their library exists, so the libraries are never destroyed.
  static auto& libraries = *new std::map<c10::DispatchKey, torch::Library>;
  const auto [entry, is_new] =
      libraries.try_emplace(key, torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  if (!is_new) return;
  torch::Library& library = entry->second;
  Replace<TapsBackward<AdaptiveAverage>>(
      library, {"_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"});
  Replace<TapsBackward<Average>>(library, {"avg_pool3d_backward"});
  Replace<TapsBackward<Padding>>(
      library,
      {"reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward",
       "replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward"});
  Replace<TapsBackward<Interpolation>>(
      library, {"upsample_linear1d_backward", "upsample_bilinear2d_backward",
                "upsample_trilinear3d_backward", "upsample_bicubic2d_backward",
                "_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward"});
  Replace<MaxPoolBackward>(library,
                           {"adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward",
                            "max_pool3d_with_indices_backward", "fractional_max_pool2d_backward",
                            "fractional_max_pool3d_backward"});
  library.impl("nll_loss2d_forward", NllLoss2d);
}

}  // namespace lockstep
