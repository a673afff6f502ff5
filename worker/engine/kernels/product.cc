#include "worker/engine/kernels/product.h"

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <memory>

// NOLINTBEGIN(portability-simd-intrinsics,modernize-avoid-c-arrays)
#define AVX512 [[gnu::target("avx512f")]]

namespace lockstep {
namespace {

constexpr int kWidth = 16;  // Floats in a register.
// The micro-kernel keeps its part of the result in 24 of the 32 registers.
constexpr int kMicroRows = 6;
constexpr int kMicroVectors = 4;
constexpr int kMicroColumns = kMicroVectors * kWidth;
// A block of the right matrix stays in the L2 cache, and the micro-kernel's rows of the left matrix
// stay in the L1 cache.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kBlockRows = 48;

struct Buffers {
  alignas(64) std::array<float, kBlockDepth * kBlockColumns> right;
  alignas(64) std::array<float, kBlockDepth * kBlockRows> left;
};

// Returns the mask for the first `count` floats of a register. `count` may be out of range.
__mmask16 FirstOf(int64_t count) { return (1U << std::clamp<int64_t>(count, 0, kWidth)) - 1; }

AVX512 inline void Transpose(__m512 (&rows)[kWidth]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(kWidth / 2));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m512 mixed[kWidth];
#pragma GCC unroll 8
    for (int i = 0; i < kWidth / 2; ++i) {
      mixed[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + kWidth / 2]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + kWidth / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) rows[i] = mixed[i];
  }
}

// Copies `depth` × `columns` floats into row-major panels of kMicroColumns, padded with zeros.
AVX512 void PackRight(MatrixView from, int64_t depth, int64_t columns, float* to) {
  const auto place = [&](int64_t k, int64_t column) {
    return to + (column / kMicroColumns * depth + k) * kMicroColumns + column % kMicroColumns;
  };
  if (from.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < columns; j += kWidth) {
        _mm512_store_ps(place(k, j), _mm512_maskz_loadu_ps(FirstOf(columns - j),
                                                           from.data + k * from.row_stride + j));
      }
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += kWidth) {
    for (int64_t k = 0; k < depth; k += kWidth) {
      __m512 square[kWidth];
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        square[i] = _mm512_maskz_loadu_ps(j + i < columns ? FirstOf(depth - k) : 0,
                                          from.data + (j + i) * from.column_stride + k);
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) {
        if (k + i < depth) _mm512_store_ps(place(k + i, j), square[i]);
      }
    }
  }
}

// Copies the columns of a column-major block next to one another, so that they do not compete for
// the same cache set.
AVX512 MatrixView PackLeft(MatrixView from, int64_t rows, int64_t depth, float* to) {
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t i = 0; i < rows; i += kWidth) {
      _mm512_store_ps(
          to + k * kBlockRows + i,
          _mm512_maskz_loadu_ps(FirstOf(rows - i), from.data + k * from.column_stride + i));
    }
  }
  return {to, 1, kBlockRows};
}

// Memory that is about to be packed, as kBlockDepth ranges of `length` floats. Each call of the
// micro-kernel prefetches one cache line of every range.
struct Prefetch {
  const float* data = nullptr;
  int64_t stride = 0;
  int64_t length = 0;
};

// The ranges lie along the dim whose stride is 1.
Prefetch PrefetchOf(MatrixView block, int64_t rows, int64_t columns) {
  return block.column_stride == 1 ? Prefetch{block.data, block.row_stride, columns}
                                  : Prefetch{block.data, block.column_stride, rows};
}

struct MicroProduct {
  MatrixView left;
  const float* panel;
  int64_t depth;
  float* result;
  int64_t result_stride;
  int64_t columns;
  float factor;
  bool adds;
  Prefetch ahead;
};

template <int kRows, int kVectors>
AVX512 void MicroKernel(const MicroProduct& micro) {
  __m512 sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = _mm512_setzero_ps();
      __builtin_prefetch(micro.result + i * micro.result_stride + j * kWidth, 1);
    }
  }
  const float* left = micro.left.data;
  const float* right = micro.panel;
  const int64_t down = micro.left.row_stride;
  const int64_t across = micro.left.column_stride;
  const float* ahead = micro.ahead.data;
  const int64_t onwards = micro.ahead.stride;
#pragma GCC unroll 2
  for (int64_t k = micro.depth; k > 0; --k, left += across, right += kMicroColumns) {
    __builtin_prefetch(ahead, 0, 2);
    ahead += onwards;
    __m512 row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) row[j] = _mm512_load_ps(right + j * kWidth);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const __m512 element = _mm512_set1_ps(left[i * down]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = _mm512_fmadd_ps(element, row[j], sums[i][j]);
    }
  }
  const __m512 factor = _mm512_set1_ps(micro.factor);
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* place = micro.result + i * micro.result_stride + j * kWidth;
      const __mmask16 mask = FirstOf(micro.columns - j * kWidth);
      const __m512 sum = sums[i][j] * factor;
      _mm512_mask_storeu_ps(place, mask,
                            micro.adds ? _mm512_maskz_loadu_ps(mask, place) + sum : sum);
    }
  }
}

template <int kRows>
constexpr std::array kByVectors = {MicroKernel<kRows, 1>, MicroKernel<kRows, 2>,
                                   MicroKernel<kRows, 3>, MicroKernel<kRows, 4>};
constexpr std::array kByRows = {kByVectors<1>, kByVectors<2>, kByVectors<3>,
                                kByVectors<4>, kByVectors<5>, kByVectors<6>};

MatrixView From(MatrixView matrix, int64_t row, int64_t column) {
  matrix.data += row * matrix.row_stride + column * matrix.column_stride;
  return matrix;
}

// Computes a product that is no larger than one block, and whose right matrix is packed already.
void MultiplyBlock(const Product& block, Prefetch& next_left, Prefetch& next_right) {
  for (int64_t i = 0; i < block.rows; i += kMicroRows) {
    const auto& kernels = kByRows[std::min<int64_t>(kMicroRows, block.rows - i) - 1];
    for (int64_t j = 0; j < block.columns; j += kMicroColumns) {
      const int64_t columns = std::min<int64_t>(kMicroColumns, block.columns - j);
      Prefetch& next = next_left.length > 0 ? next_left : next_right;
      const Prefetch ahead = next.length > 0 ? next : Prefetch{block.right.data};
      if (next.length > 0) next = {next.data + kWidth, next.stride, next.length - kWidth};
      kernels[(columns - 1) / kWidth]({From(block.left, i, 0), block.right.data + j * block.depth,
                                       block.depth, block.result + i * block.result_stride + j,
                                       block.result_stride, columns, block.factor, block.adds,
                                       ahead});
    }
  }
}

}  // namespace

bool CanMultiply() { return __builtin_cpu_supports("avx512f"); }

void Multiply(const Product& product) {
  thread_local const auto buffers = std::make_unique_for_overwrite<Buffers>();
  Product block = product;
  block.right.data = buffers->right.data();
  for (int64_t j = 0; j < product.columns; j += kBlockColumns) {
    block.columns = std::min(kBlockColumns, product.columns - j);
    for (int64_t k = 0; k < product.depth; k += kBlockDepth) {
      block.depth = std::min(kBlockDepth, product.depth - k);
      block.adds = product.adds || k > 0;
      PackRight(From(product.right, k, j), block.depth, block.columns, buffers->right.data());
      const int64_t next_k = k + kBlockDepth < product.depth ? k + kBlockDepth : 0;
      const int64_t next_j = next_k > 0 ? j : j + kBlockColumns;
      Prefetch next_right;
      if (next_j < product.columns)
        next_right = PrefetchOf(From(product.right, next_k, next_j), kBlockDepth, kBlockColumns);
      for (int64_t i = 0; i < product.rows; i += kBlockRows) {
        block.rows = std::min(kBlockRows, product.rows - i);
        block.left = From(product.left, i, k);
        Prefetch next_left;
        if (block.left.column_stride != 1) {
          block.left = PackLeft(block.left, block.rows, block.depth, buffers->left.data());
          const bool is_last = i + kBlockRows >= product.rows;
          next_left =
              PrefetchOf(From(product.left, is_last ? 0 : i + kBlockRows, is_last ? next_k : k),
                         kBlockRows, kBlockDepth);
        }
        block.result = product.result + i * product.result_stride + j;
        MultiplyBlock(block, next_left, next_right);
      }
    }
  }
}

}  // namespace lockstep
// NOLINTEND(portability-simd-intrinsics,modernize-avoid-c-arrays)
