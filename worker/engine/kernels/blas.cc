// Replaces MKL's fp32 matrix product with ours where ours is faster: on AMD processors with
// AVX-512, which MKL leaves unused. The loader binds LibTorch's calls to the definition here, so it
// serves every operator, forward and backward. The choice is safe for repeatability, because the
// numerics identity names both the vendor and the instruction set.
#include <ATen/Parallel.h>

#include <algorithm>

#include "worker/engine/kernels/product.h"

// NOLINTBEGIN(readability-identifier-naming): the names are those of BLAS.
// MKL exports each routine under several names, so its own sgemm_ can still be called by this one.
extern "C" void sgemm(const char*, const char*, const int*, const int*, const int*, const float*,
                      const float*, const int*, const float*, const int*, const float*, float*,
                      const int*);

namespace lockstep {
namespace {

// If a side of the product is shorter than this, packing costs more than it gains.
constexpr int kLeastSide = 16;

MatrixView ViewOf(const float* data, char transposition, int stride) {
  const bool is_plain = transposition == 'n' || transposition == 'N';
  return {data, is_plain ? stride : 1, is_plain ? 1 : stride};
}

// Splits the result among LibTorch's threads. Where it is split changes no bit.
void MultiplyInParallel(const Product& whole) {
  // A thread's part is a multiple of kStep, and a side of at most kLeastSteps is not split.
  constexpr int64_t kStep = 64;
  constexpr int64_t kLeastSteps = 3;
  const bool by_rows = whole.rows > whole.columns;
  const int64_t length = by_rows ? whole.rows : whole.columns;
  at::parallel_for(0, (length + kStep - 1) / kStep, kLeastSteps, [&](int64_t first, int64_t last) {
    Product part = whole;
    const int64_t begin = first * kStep;
    (by_rows ? part.rows : part.columns) = std::min(last * kStep, length) - begin;
    part.left.data += by_rows ? begin * whole.left.row_stride : 0;
    part.right.data += by_rows ? 0 : begin * whole.right.column_stride;
    part.result += by_rows ? begin * whole.result_stride : begin;
    Multiply(part);
  });
}

}  // namespace

// BLAS is column-major and Multiply is row-major, so this computes the transposed product, with `b`
// on the left and `a` on the right.
extern "C" void sgemm_(const char* how_a, const char* how_b, const int* m, const int* n,
                       const int* k, const float* alpha, const float* a, const int* stride_a,
                       const float* b, const int* stride_b, const float* beta, float* c,
                       const int* stride_c) {
  static const bool is_faster = CanMultiply() && __builtin_cpu_is("amd");
  if (!is_faster || std::min({*m, *n, *k}) < kLeastSide || *alpha == 0 ||
      (*beta != 0 && *beta != 1))
    return sgemm(how_a, how_b, m, n, k, alpha, a, stride_a, b, stride_b, beta, c, stride_c);
  MultiplyInParallel({*n, *m, *k, ViewOf(b, *how_b, *stride_b), ViewOf(a, *how_a, *stride_a), c,
                      *stride_c, *alpha, *beta == 1});
}
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep
