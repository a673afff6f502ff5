// A 2-D convolution with one group, as a matrix product with the patches of its input.
#include <ATen/ops/col2im.h>
#include <ATen/ops/im2col.h>
#include <ATen/ops/linear.h>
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

at::Tensor ConvolveByPatches(const at::Tensor& input, const at::Tensor& weight,
                             const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                             at::IntArrayRef padding, at::IntArrayRef dilation, bool is_transposed,
                             at::IntArrayRef /*output_padding*/, int64_t groups) {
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
  library.impl("convolution", ConvolveByPatches);
  library.impl("convolution_backward", ConvolutionGradients);
}

}  // namespace
}  // namespace lockstep
