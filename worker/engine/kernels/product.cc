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
// A tile of the result fills 24 of the 32 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
constexpr int kTileColumns = kTileVectors * kWidth;
// A block of the right matrix stays in the second cache, and a tile's rows of the left in the
// first.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kBlockRows = 48;

struct Buffers {
  alignas(64) std::array<float, kBlockDepth * kBlockColumns> right;
  alignas(64) std::array<float, kBlockDepth * kBlockRows> left;
};

// Of the first `count` floats of a register; any number will do.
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

// Copies `depth` × `columns` into panels of kTileColumns, each of them row-major and padded with 0.
AVX512 void PackRight(MatrixView from, int64_t depth, int64_t columns, float* to) {
  const auto place = [&](int64_t k, int64_t column) {
    return to + (column / kTileColumns * depth + k) * kTileColumns + column % kTileColumns;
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

// Brings the columns of a column-major block close together, where they share no set of the cache.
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

// Memory that is soon to be packed, as kBlockDepth runs of `length` floats. While a tile is
// multiplied, one cache line of each run is fetched.
struct Ahead {
  const float* data = nullptr;
  int64_t stride = 0;
  int64_t length = 0;
};

// Its runs lie along the dim whose stride is 1.
Ahead AheadOf(MatrixView block, int64_t rows, int64_t columns) {
  return block.column_stride == 1 ? Ahead{block.data, block.row_stride, columns}
                                  : Ahead{block.data, block.column_stride, rows};
}

struct Tile {
  MatrixView left;
  const float* panel;
  int64_t depth;
  float* result;
  int64_t result_stride;
  int64_t columns;
  float factor;
  bool adds;
  Ahead ahead;
};

template <int kRows, int kVectors>
AVX512 void MultiplyTile(const Tile& tile) {
  __m512 sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = _mm512_setzero_ps();
      __builtin_prefetch(tile.result + i * tile.result_stride + j * kWidth, 1);
    }
  }
  const float* left = tile.left.data;
  const float* right = tile.panel;
  const int64_t down = tile.left.row_stride;
  const int64_t across = tile.left.column_stride;
  const float* ahead = tile.ahead.data;
  const int64_t onwards = tile.ahead.stride;
#pragma GCC unroll 2
  for (int64_t k = tile.depth; k > 0; --k, left += across, right += kTileColumns) {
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
  const __m512 factor = _mm512_set1_ps(tile.factor);
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* place = tile.result + i * tile.result_stride + j * kWidth;
      const __mmask16 mask = FirstOf(tile.columns - j * kWidth);
      const __m512 sum = sums[i][j] * factor;
      _mm512_mask_storeu_ps(place, mask,
                            tile.adds ? _mm512_maskz_loadu_ps(mask, place) + sum : sum);
    }
  }
}

template <int kRows>
constexpr std::array kByVectors = {MultiplyTile<kRows, 1>, MultiplyTile<kRows, 2>,
                                   MultiplyTile<kRows, 3>, MultiplyTile<kRows, 4>};
constexpr std::array kByRows = {kByVectors<1>, kByVectors<2>, kByVectors<3>,
                                kByVectors<4>, kByVectors<5>, kByVectors<6>};

MatrixView From(MatrixView matrix, int64_t row, int64_t column) {
  matrix.data += row * matrix.row_stride + column * matrix.column_stride;
  return matrix;
}

// For a product that is no larger than a block, and whose right matrix is packed.
void MultiplyBlock(const Product& block, Ahead& next_left, Ahead& next_right) {
  for (int64_t i = 0; i < block.rows; i += kTileRows) {
    const auto& kernels = kByRows[std::min<int64_t>(kTileRows, block.rows - i) - 1];
    for (int64_t j = 0; j < block.columns; j += kTileColumns) {
      const int64_t columns = std::min<int64_t>(kTileColumns, block.columns - j);
      Ahead& next = next_left.length > 0 ? next_left : next_right;
      const Ahead ahead = next.length > 0 ? next : Ahead{block.right.data};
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
      Ahead next_right;
      if (next_j < product.columns)
        next_right = AheadOf(From(product.right, next_k, next_j), kBlockDepth, kBlockColumns);
      for (int64_t i = 0; i < product.rows; i += kBlockRows) {
        block.rows = std::min(kBlockRows, product.rows - i);
        block.left = From(product.left, i, k);
        Ahead next_left;
        if (block.left.column_stride != 1) {
          block.left = PackLeft(block.left, block.rows, block.depth, buffers->left.data());
          const bool is_last = i + kBlockRows >= product.rows;
          next_left =
              AheadOf(From(product.left, is_last ? 0 : i + kBlockRows, is_last ? next_k : k),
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
