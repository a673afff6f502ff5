// The two convolutions that are portable. A 2-D one with one group is a matrix product with the
// patches of its input. A 1-D one with a group for each channel, as state-space and
// linear-attention layers have, is a sum of shifted copies of its input.
#include <ATen/ops/col2im.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/im2col.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "worker/engine/portable/reals.h"

namespace lockstep {
namespace {

struct PatchGrid {
  PatchGrid(const at::Tensor& weight, at::IntArrayRef strides, at::IntArrayRef paddings,
            at::IntArrayRef dilations, bool is_transposed, int64_t groups)
      : kernel{weight.size(-2), weight.size(-1)},
        stride{strides.front(), strides.back()},
        padding{paddings.front(), paddings.back()},
        dilation{dilations.front(), dilations.back()} {
    TORCH_CHECK(weight.dim() == 4 && !is_transposed && groups == 1,
                "this convolution has no portable kernel; give the job `arithmetic: vendor`");
  }

  // Returns [samples × patches, channels × kernel], with a row for each patch.
  at::Tensor PatchesOf(const at::Tensor& input) const {
    return at::im2col(input, kernel, dilation, padding, stride).transpose(1, 2).flatten(0, 1);
  }

  int64_t PatchesAlong(size_t dim, int64_t size) const {
    return (size + 2 * padding[dim] - dilation[dim] * (kernel[dim] - 1) - 1) / stride[dim] + 1;
  }

  std::array<int64_t, 2> kernel, stride, padding, dilation;
};

class ChannelFilters {
 public:
  static bool Fits(const at::Tensor& weight, bool is_transposed, int64_t groups) {
    return weight.dim() == 3 && !is_transposed && weight.size(0) == groups && weight.size(1) == 1;
  }

  ChannelFilters(const at::Tensor& input, const at::Tensor& weight, int64_t stride, int64_t padding,
                 int64_t dilation)
      : padded_(at::constant_pad_nd(Widened(input), {padding, padding})),
        taps_(Widened(weight).squeeze(1).split(1, /*dim=*/1)),
        stride_(stride),
        padding_(padding),
        dilation_(dilation) {}

  at::Tensor Apply(const std::optional<at::Tensor>& bias) const {
    const at::Tensor sum = Under(padded_, 0).mul(taps_[0]);
    for (int64_t tap = 1; tap < std::ssize(taps_); ++tap)
      sum.add_(Under(padded_, tap).mul(taps_[tap]));
    return bias && bias->defined() ? sum.add_(bias->unsqueeze(1)) : sum;
  }

  at::Tensor InputGradient(const at::Tensor& gradient) const {
    const at::Tensor sum = padded_.new_zeros(padded_.sizes());
    for (int64_t tap = 0; tap < std::ssize(taps_); ++tap)
      Under(sum, tap).add_(gradient.mul(taps_[tap]));
    return sum.slice(2, padding_, sum.size(2) - padding_);
  }

  at::Tensor WeightGradient(const at::Tensor& gradient) const {
    std::vector<at::Tensor> sums(taps_.size());
    for (int64_t tap = 0; tap < std::ssize(taps_); ++tap)
      sums[tap] = Under(padded_, tap).mul(gradient).sum(at::IntArrayRef{0, 2});
    return at::stack(sums, 1).unsqueeze(1);
  }

 private:
  // The positions that one tap of the filters passes over.
  at::Tensor Under(const at::Tensor& x, int64_t tap) const {
    const int64_t later = (std::ssize(taps_) - 1 - tap) * dilation_;
    return x.slice(2, tap * dilation_, x.size(2) - later, stride_);
  }

  at::Tensor padded_;
  std::vector<at::Tensor> taps_;  // Each is [channels, 1].
  int64_t stride_, padding_, dilation_;
};

at::Tensor Convolution(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                       at::IntArrayRef padding, at::IntArrayRef dilation, bool is_transposed,
                       at::IntArrayRef /*output_padding*/, int64_t groups) {
  if (ChannelFilters::Fits(weight, is_transposed, groups)) {
    return ChannelFilters(input, weight, stride[0], padding[0], dilation[0])
        .Apply(bias)
        .to(input.scalar_type())
        .contiguous();
  }
  const PatchGrid grid(weight, stride, padding, dilation, is_transposed, groups);
  return at::linear(grid.PatchesOf(input), weight.flatten(1), bias)
      .view({input.size(0), grid.PatchesAlong(0, input.size(2)),
             grid.PatchesAlong(1, input.size(3)), weight.size(0)})
      .permute({0, 3, 1, 2})
      .contiguous(input.suggest_memory_format());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> ConvolutionGradients(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& weight,
    at::OptionalIntArrayRef /*bias_sizes*/, at::IntArrayRef stride, at::IntArrayRef padding,
    at::IntArrayRef dilation, bool is_transposed, at::IntArrayRef /*output_padding*/,
    int64_t groups, std::array<bool, 3> wants) {
  if (ChannelFilters::Fits(weight, is_transposed, groups)) {
    const ChannelFilters filters(input, weight, stride[0], padding[0], dilation[0]);
    return {wants[0] ? filters.InputGradient(gradient).to(input.scalar_type()) : at::Tensor(),
            wants[1] ? filters.WeightGradient(gradient).to(weight.scalar_type()) : at::Tensor(),
            wants[2] ? gradient.sum(at::IntArrayRef{0, 2}) : at::Tensor()};
  }
  const PatchGrid grid(weight, stride, padding, dilation, is_transposed, groups);
  const at::Tensor rows = gradient.permute({0, 2, 3, 1}).flatten(0, 2);
  at::Tensor of_input;
  if (wants[0]) {
    const at::Tensor of_patches = Widened(rows).mm(Widened(weight).flatten(1));
    of_input =
        at::col2im(of_patches.unflatten(0, {input.size(0), -1}).transpose(1, 2),
                   input.sizes().slice(2), grid.kernel, grid.dilation, grid.padding, grid.stride)
            .to(input.scalar_type());
  }
  return {of_input,
          wants[1] ? rows.t().mm(grid.PatchesOf(input)).view(weight.sizes()) : at::Tensor(),
          wants[2] ? rows.sum(0) : at::Tensor()};
}

TORCH_LIBRARY_IMPL(aten, PORTABLE_KEY, library) {
  library.impl("convolution", Convolution);
  library.impl("convolution_backward", ConvolutionGradients);
}

}  // namespace
}  // namespace lockstep
