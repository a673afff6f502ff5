// Fused, differentiable operators, which take fewer passes over memory than the stock operators
// that they replace. In fp32, and for most of them in bf16, they run the kernels of rows.h and have
// no second derivative. In other types they are composed of stock operators.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace lockstep {

// Computes aten::rms_norm over the last dim, in the weight's dtype.
at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& weight, double epsilon);

// Applies the rotary position embedding to `x`, of the shape [samples, heads, positions, size], by
// rotating each pair of elements i and i + size/2. `cosines` has the shape [positions, size], or
// [samples × positions, size] if the samples' positions differ, and its two halves are equal.
// `sines` has the same rows and is half as wide. A bf16 `x` with fp32 tables gives bf16. Otherwise
// the result has the tables' dtype.
at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines);

// Computes silu(gate) × up.
at::Tensor SwiGlu(const at::Tensor& gate, const at::Tensor& up);
// The same for the two halves of the last dim, which it does not copy.
at::Tensor SwiGluOfHalves(const at::Tensor& x);

// Returns each row's log-sum-exp and its logit at the index in `picks`, in fp32 or wider. Their
// difference is the cross-entropy. Backward keeps nothing as large as the logits, except the logits
// themselves. With `is_shifted`, the same constant is subtracted from both results of a row, so
// that their difference has a smaller rounding error.
std::pair<at::Tensor, at::Tensor> LogSumExpAndPick(const at::Tensor& logits,
                                                   const at::Tensor& picks, bool is_shifted);

}  // namespace lockstep
