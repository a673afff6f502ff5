// Our own kernels. Each takes a contiguous tensor, and gives the same bits on every CPU and GPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// Fills `out` with elements `first` and on of the random tensor that `key` names.
void FillRandom(const at::Tensor& out, int64_t first, RandomKey key, Distribution of);

// The fp64 sum of squares of each kBlock elements.
at::Tensor BlockSquares(const at::Tensor& values);

// Adds fp64 `terms` to the int64 words of a sum of exact_sum.h.
void AddExactly(const at::Tensor& terms, const at::Tensor& words);
// The square root of each row of such words.
at::Tensor Roots(const at::Tensor& words);

// Adds the fingerprint of `values`, which are elements `first` and on of a larger tensor, to the
// one int64 of `sum`, modulo 2^64.
void AddFingerprint(const at::Tensor& values, int64_t first, const at::Tensor& sum);

// The same for the sketch. It is taken on the host, and its last bits depend on how a tensor is
// split.
void AddSketch(const at::Tensor& values, int64_t first, std::span<double, kSketchSize> sums);

}  // namespace lockstep
