// sum = a × b + sum with a single rounding, for the vectors of each instruction set.
#pragma once

#include <immintrin.h>

#include <cmath>

#include "worker/engine/kernels/vectorised.h"

// NOLINTBEGIN(portability-simd-intrinsics)
namespace lockstep {

template <typename Real, int kBytes>
using VectorOf [[gnu::vector_size(kBytes)]] = Real;

[[TARGET_AVX512]] inline void MultiplyAdd(float a, const VectorOf<float, 64>& b,
                                          VectorOf<float, 64>& sum) {
  sum = _mm512_fmadd_ps(_mm512_set1_ps(a), b, sum);
}

[[TARGET_AVX512]] inline void MultiplyAdd(double a, const VectorOf<double, 64>& b,
                                          VectorOf<double, 64>& sum) {
  sum = _mm512_fmadd_pd(_mm512_set1_pd(a), b, sum);
}

[[TARGET_AVX2]] inline void MultiplyAdd(float a, const VectorOf<float, 32>& b,
                                        VectorOf<float, 32>& sum) {
  sum = _mm256_fmadd_ps(_mm256_set1_ps(a), b, sum);
}

[[TARGET_AVX2]] inline void MultiplyAdd(double a, const VectorOf<double, 32>& b,
                                        VectorOf<double, 32>& sum) {
  sum = _mm256_fmadd_pd(_mm256_set1_pd(a), b, sum);
}

// Without the instruction, the product is exact in fp64, and the sum is rounded to fp64 and then to
// fp32. Two roundings to nearest would sometimes differ from one. So the first rounds to odd: an
// inexact sum becomes whichever of its two neighbours has the lowest bit set (Boldo and Melquiond,
// 2008).
inline void MultiplyAdd(float a, const VectorOf<float, 8>& b, VectorOf<float, 8>& sum) {
  using Wide = VectorOf<double, 16>;
  using Bits = VectorOf<int64_t, 16>;
  const Wide product = double{a} * __builtin_convertvector(b, Wide);
  const Wide addend = __builtin_convertvector(sum, Wide);
  const Wide nearest = product + addend;
  const Wide taken = nearest - product;
  const Wide error = (product - (nearest - taken)) + (addend - taken);
  // It is negative if the rounding went away from 0, and NaN if the sum is not finite.
  const Wide direction = error * nearest;
  const Bits went_up = direction < 0;
  const Bits odd =
      (__builtin_bit_cast(Bits, nearest) + went_up) | ((went_up | (direction > 0)) & 1);
  sum = __builtin_convertvector(__builtin_bit_cast(Wide, odd), VectorOf<float, 8>);
}

inline void MultiplyAdd(double a, const VectorOf<double, 8>& b, VectorOf<double, 8>& sum) {
  sum[0] = std::fma(a, b[0], sum[0]);
}

}  // namespace lockstep
// NOLINTEND(portability-simd-intrinsics)
