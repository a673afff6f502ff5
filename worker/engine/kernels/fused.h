// Operators that take fewer passes over memory than autograd's own formulas. In fp32, and in bf16
// where they take it, they run the kernels of rows.h and have no second derivative. In other types
// they are composed of stock operators.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace lockstep {

// aten::rms_norm over the last dim, in the weight's type.
at::Tensor RmsNorm(const at::Tensor& x, const at::Tensor& weight, double epsilon);

// Rotary position embedding of [samples, heads, positions, size]: turns each pair (i, i + size /
// 2). `cosines` is [positions, size] with two equal halves, or has such rows for each sample in
// turn, and `sines` is one such half. A bf16 `x` gives bf16, and any other the type of the tables.
at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines);

// silu(gate) × up.
at::Tensor SwiGlu(const at::Tensor& gate, const at::Tensor& up);

// For each row of logits, its log-sum-exp and its element number `picks`, in fp32 or wider. It
// keeps nothing of their size but the logits themselves. With `is_shifted`, both results lack one
// constant of the row, so that their difference is rounded less.
std::pair<at::Tensor, at::Tensor> TotalAndPick(const at::Tensor& logits, const at::Tensor& picks,
                                               bool is_shifted);

}  // namespace lockstep
