// Our fused operators in the dispatcher.
//
// - lockstep::rms_norm, lockstep::rotate and lockstep::swiglu are the kernels of kernels/fused.h.
// - lockstep::rotate_by_halves is lockstep::rotate for tables of the shape [rows or 1, 1, length,
//   size], each of which has two equal halves.
// - lockstep::cross_entropy_loss equals the stock operator for rows of logits and their classes,
//   with the reduction Sum, no weights and no smoothing.
// - lockstep::conv2d equals the stock operator, but keeps the channels last in memory, where batch
//   norm is vectorised too.
#include "worker/engine/kernels/fused.h"

#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>
#include <torch/library.h>

namespace lockstep {
namespace {

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& targets,
                        const std::optional<at::Tensor>& /*weight*/, int64_t /*reduction*/,
                        int64_t ignored, double /*smoothing*/) {
  const at::Tensor is_ignored = targets.eq(ignored);
  const auto [totals, picked] =
      LogSumExpAndPick(logits, targets.masked_fill(is_ignored, 0), /*is_shifted=*/true);
  return totals.sub(picked).masked_fill(is_ignored, 0).sum();
}

at::Tensor RotateByHalves(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines) {
  return Rotate(x, cosines.flatten(0, 2), sines.flatten(0, 2).slice(1, 0, x.size(3) / 2));
}

at::Tensor Convolve(const at::Tensor& input, const at::Tensor& weight,
                    const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                    at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  const at::Tensor x = input.contiguous(at::MemoryFormat::ChannelsLast);
  if (weight.size(2) * weight.size(3) > 1 || groups > 1 || padding.at(0) + padding.at(1) > 0)
    return at::conv2d(x, weight, bias, stride, padding, dilation, groups);
  // This takes one product for the whole micro-batch, where LibTorch takes one for each sample.
  at::Tensor pixels = x.permute({0, 2, 3, 1});
  for (const int64_t dim : {1, 2}) {
    if (stride.at(dim - 1) > 1) pixels = pixels.slice(dim, 0, pixels.size(dim), stride[dim - 1]);
  }
  return at::linear(pixels.contiguous(), weight.flatten(1), bias).permute({0, 3, 1, 2});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("rotate(Tensor x, Tensor cosines, Tensor sines) -> Tensor", Rotate);
  library.def("rotate_by_halves(Tensor x, Tensor cosines, Tensor sines) -> Tensor", RotateByHalves);
  library.def("rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor", RmsNorm);
  library.def("swiglu(Tensor gate, Tensor up) -> Tensor", SwiGlu);
  library.def(
      "cross_entropy_loss(Tensor self, Tensor target, Tensor? weight, int reduction, "
      "int ignore_index, float label_smoothing=0.) -> Tensor",
      CrossEntropy);
  library.def(
      "conv2d(Tensor input, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, "
      "int[2] dilation, int groups) -> Tensor",
      Convolve);
}

}  // namespace lockstep
