// Takes LibTorch's fp32 matrix products from MKL where ours is the faster: on AMD's processors with
// AVX-512, which MKL leaves unused. The loader binds LibTorch's calls to these definitions, so they
// serve every operator, forward and backward. The numerics identity names both the vendor and the
// instruction set.
#include <ATen/Parallel.h>

#include <algorithm>

#include "worker/engine/kernels/product.h"

// NOLINTBEGIN(readability-identifier-naming): the names are those of BLAS.
// MKL has each routine under several names.
extern "C" void sgemm(const char*, const char*, const int*, const int*, const int*, const float*,
                      const float*, const int*, const float*, const int*, const float*, float*,
                      const int*);

namespace lockstep {
namespace {

// Below it, packing costs more than it gains.
constexpr int kLeastSide = 16;

MatrixView ViewOf(const float* data, char transposition, int stride) {
  const bool is_plain = transposition == 'n' || transposition == 'N';
  return {data, is_plain ? stride : 1, is_plain ? 1 : stride};
}

// The parts' borders change no bit.
void MultiplyInParallel(const Product& whole) {
  constexpr int64_t kStep = 192;
  const bool by_rows = whole.rows > whole.columns;
  const int64_t length = by_rows ? whole.rows : whole.columns;
  at::parallel_for(0, (length + kStep - 1) / kStep, 1, [&](int64_t first, int64_t last) {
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

// BLAS is column-major, so ours is the transposed product: of b and a.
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
