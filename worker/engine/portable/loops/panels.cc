#include "worker/engine/portable/loops/panels.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/loops/fused_multiply_add.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array would drop the attribute of a vector type.
namespace lockstep {
namespace {

// Computes kRows × kPanels of a product in registers of kBytes each.
template <int kBytes, int kRows, int kPanels, typename Real>
void MultiplyInRegisters(const PanelProduct<Real>& product, const Real* left, const Real* right,
                         Real* result) {
  using Vector = VectorOf<Real, kBytes>;
  constexpr int kWidth = kBytes / sizeof(Real);
  constexpr int kInPanel = kPanel<Real> / kWidth;
  constexpr int kVectors = kPanels * kInPanel;
  const auto place = [&](int i, int j) { return result + i * product.result_stride + j * kWidth; };

  Vector sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      Vector start = {};
      if (product.chain == Chain::kContinues) std::memcpy(&start, place(i, j), kBytes);
      sums[i][j] = start;
      if (j % kInPanel == 0) __builtin_prefetch(place(i, j), 1);
    }
  }
  const int64_t down = product.left.row_stride;
  const int64_t across = product.left.depth_stride;
  const int64_t next_row = product.right.row_stride;
  const int64_t next_panel = product.right.panel_stride;
  const int64_t stretch = product.ahead.empty() ? product.depth : kFetchInterval / kPanels;
  for (int64_t rest = product.depth; rest > 0; rest -= stretch) {
    for (Lookahead& block : product.ahead) block.FetchSome();
#pragma GCC unroll 4
    for (int64_t k = std::min(rest, stretch); k > 0; --k, left += across, right += next_row) {
      Vector row[kVectors];
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j)
        std::memcpy(&row[j], right + j / kInPanel * next_panel + j % kInPanel * kWidth, kBytes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) MultiplyAdd(left[i * down], row[j], sums[i][j]);
      }
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) {
      Vector end = sums[i][j];
      if (product.chain == Chain::kIsAdded) {
        Vector before;
        std::memcpy(&before, place(i, j), kBytes);
        end += before;
      }
      std::memcpy(place(i, j), &end, kBytes);
    }
  }
}

// Computes kRows rows of a product. They take 24 of AVX-512's 32 registers, and 12 of AVX2's 16.
template <int kRows, typename Real>
void MultiplyBand(const PanelProduct<Real>& whole, const Real* left, Real* result) {
  const auto in_steps = [&]<int kBytes, int kPanels>(int64_t first, auto run) {
    const int64_t end = whole.panels - (whole.panels - first) % kPanels;
    if (first == end) return end;
    run([=, product = whole] {
      for (int64_t panel = first; panel < end; panel += kPanels) {
        MultiplyInRegisters<kBytes, kRows, kPanels>(
            product, left, product.right.data + panel * product.right.panel_stride,
            result + panel * kPanel<Real>);
      }
    });
    return end;
  };
  switch (ChosenInstructions()) {
    case InstructionSet::kAvx512: {
      const auto run = [](const auto& body) { RunWithAvx512(body); };
      int64_t done = in_steps.template operator()<64, 4>(0, run);
      done = in_steps.template operator()<64, 2>(done, run);
      in_steps.template operator()<64, 1>(done, run);
      break;
    }
    case InstructionSet::kAvx2:
      in_steps.template operator()<32, 1>(0, [](const auto& body) { RunWithAvx2(body); });
      break;
    case InstructionSet::kPlain:
      // Without vector registers to fill, rows gain nothing from being computed together.
      for (int row = 0; row < kRows; ++row) {
        for (int64_t panel = 0; panel < whole.panels; ++panel) {
          MultiplyInRegisters<8, 1, 1>(whole, left + row * whole.left.row_stride,
                                       whole.right.data + panel * whole.right.panel_stride,
                                       result + row * whole.result_stride + panel * kPanel<Real>);
        }
      }
  }
}

template <typename Real>
void TransposeEightByEight(const Real* from, int64_t from_stride, Real* to, int64_t to_stride) {
  using Half = VectorOf<Real, 4 * sizeof(Real)>;
  using Row = VectorOf<Real, 8 * sizeof(Real)>;
#pragma GCC unroll 2
  for (int first = 0; first < 8; first += 4) {
    // Each of these has four columns of row i, and then the same columns of row i + 4.
    Row rows[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      Half upper;
      Half lower;
      std::memcpy(&upper, from + i * from_stride + first, sizeof(Half));
      std::memcpy(&lower, from + (i + 4) * from_stride + first, sizeof(Half));
      rows[i] = __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 4, 5, 6, 7);
    }
#pragma GCC unroll 2
    for (int round = 0; round < 2; ++round) {
      Row mixed[4];
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 2], 0, 8, 1, 9, 4, 12, 5, 13);
        mixed[2 * i + 1] =
            __builtin_shufflevector(rows[i], rows[i + 2], 2, 10, 3, 11, 6, 14, 7, 15);
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) rows[i] = mixed[i];
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) std::memcpy(to + (first + i) * to_stride, &rows[i], sizeof(Row));
  }
}

}  // namespace

template <typename Real>
void MultiplyPanels(const PanelProduct<Real>& product) {
  static constexpr std::array kByRows = {MultiplyBand<1, Real>, MultiplyBand<2, Real>,
                                         MultiplyBand<3, Real>, MultiplyBand<4, Real>,
                                         MultiplyBand<5, Real>, MultiplyBand<6, Real>};
  static_assert(kByRows.size() == kBand);
  for (int64_t row = 0; row < product.rows; row += kBand) {
    kByRows[std::min<int64_t>(kBand, product.rows - row) - 1](
        product, product.left.data + row / kBand * product.left.band_stride,
        product.result + row * product.result_stride);
  }
}

template <typename Real>
Bands<Real> PackBands(const Real* from, int64_t stride, int64_t rows, int64_t depth, Real* to) {
  constexpr int64_t kAhead = 8;
  const int64_t whole = rows / kBand * kBand;
  for (int64_t k = 0; k < depth; ++k) {
    const Real* column = from + k * stride;
    for (int64_t i = 0; i < rows; i += kPanel<Real>)
      __builtin_prefetch(column + kAhead * stride + i);
    for (int64_t i = 0; i < whole; i += kBand)
      std::memcpy(to + i * depth + k * kBand, column + i, kBand * sizeof(Real));
    for (int64_t i = whole; i < rows; ++i) to[whole * depth + k * kBand + i - whole] = column[i];
  }
  return {to, kBand * depth, 1, kBand};
}

template <typename Real>
void Transpose(const Real* from, int64_t from_stride, int64_t rows, int64_t columns, Real* to,
               int64_t to_stride) {
  Vectorised([=] {
    const int64_t whole_rows = rows / 8 * 8;
    const int64_t whole_columns = columns / 8 * 8;
    for (int64_t i = 0; i < whole_rows; i += 8) {
      for (int64_t j = 0; j < whole_columns; j += 8)
        TransposeEightByEight(from + i * from_stride + j, from_stride, to + j * to_stride + i,
                              to_stride);
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
        to[j * to_stride + i] = from[i * from_stride + j];
    }
  });
}

template void MultiplyPanels(const PanelProduct<float>&);
template void MultiplyPanels(const PanelProduct<double>&);
template Bands<float> PackBands(const float*, int64_t, int64_t, int64_t, float*);
template Bands<double> PackBands(const double*, int64_t, int64_t, int64_t, double*);
template void Transpose(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void Transpose(const double*, int64_t, int64_t, int64_t, double*, int64_t);

}  // namespace lockstep
// NOLINTEND(modernize-avoid-c-arrays)
