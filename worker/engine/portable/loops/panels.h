// The matrix product of operands that are in the cache, and the copies that put them there. `Real`
// is float or double.
#pragma once

#include <cstdint>
#include <span>

namespace lockstep {

// A panel is this many neighbouring columns of a matrix, which fill one cache line in each row.
template <typename Real>
inline constexpr int kPanel = 64 / sizeof(Real);
// A band is this many neighbouring rows, which the innermost loop keeps in registers together.
inline constexpr int kBand = 6;

// Element (i, k) lies at data[i / kBand × band_stride + i % kBand × row_stride + k × depth_stride].
template <typename Real>
struct Bands {
  static Bands RowMajor(const Real* data, int64_t stride) {
    return {data, kBand * stride, stride, 1};
  }
  Bands FromDepth(int64_t k) const {
    return {data + k * depth_stride, band_stride, row_stride, depth_stride};
  }

  const Real* data;
  int64_t band_stride;
  int64_t row_stride;
  int64_t depth_stride;
};

// Element (k, j) lies at data[j / kPanel × panel_stride + j % kPanel + k × row_stride].
template <typename Real>
struct Panels {
  static Panels RowMajor(const Real* data, int64_t stride) { return {data, kPanel<Real>, stride}; }

  const Real* data;
  int64_t panel_stride;
  int64_t row_stride;
};

// Each element of a product is one chain of fused multiply-adds, in the order of k. This says where
// the chain starts, and what becomes of its end.
enum class Chain : uint8_t {
  kReplaces,   // It starts from 0, and replaces the result's element.
  kIsAdded,    // It starts from 0, and is added to the result's element.
  kContinues,  // It starts from the result's element, and replaces it.
};

// A product calls Lookahead::FetchSome whenever a band has taken this many rows of panels. Rarer
// and larger bursts of prefetches stall the FMA units.
inline constexpr int64_t kFetchInterval = 128;

// A block of memory that is needed next. A product fetches it into the cache, a little at a time.
struct Lookahead {
  void FetchSome() {
    for (int64_t count = pace; count > 0 && rows > 0; --count) {
      __builtin_prefetch(row + offset, 0, 2);
      offset += 64;
      if (offset < row_bytes) continue;
      row += stride_bytes;
      offset = 0;
      --rows;
    }
  }

  const char* row = nullptr;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  int64_t stride_bytes = 0;
  // The cache lines that each call fetches.
  int64_t pace = 0;
  int64_t offset = 0;
};

template <typename Real>
struct PanelProduct {
  int64_t rows;
  int64_t panels;
  int64_t depth;
  Bands<Real> left;
  Panels<Real> right;
  Real* result;  // Row-major, with room for whole panels.
  int64_t result_stride;
  Chain chain = Chain::kReplaces;
  std::span<Lookahead> ahead = {};
};

template <typename Real>
void MultiplyPanels(const PanelProduct<Real>& product);

// Copies a column-major matrix of `rows` × `depth` so that each band is consecutive in memory. `to`
// must have room for whole bands.
template <typename Real>
Bands<Real> PackBands(const Real* from, int64_t stride, int64_t rows, int64_t depth, Real* to);

// Sets to[j × to_stride + i] = from[i × from_stride + j], for i < rows and j < columns.
template <typename Real>
void Transpose(const Real* from, int64_t from_stride, int64_t rows, int64_t columns, Real* to,
               int64_t to_stride);

constexpr int64_t RoundUp(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

}  // namespace lockstep
