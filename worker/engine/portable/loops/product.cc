#include "worker/engine/portable/loops/product.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/loops/panels.h"

namespace lockstep {
namespace {

// A block of the right matrix stays in the L2 cache, and one band of the left matrix at a time in
// the L1 cache. Of these sizes, only the depth affects the bits.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockPanels = 16;
constexpr int64_t kBlockRows = 8 * kBand;

template <typename Real>
struct ProductBuffers {
  alignas(64) std::array<Real, kBlockDepth * kBlockPanels * kPanel<Real>> right;
  alignas(64) std::array<Real, kBlockDepth * kBlockRows> left;
  alignas(64) std::array<Real, kBlockRows * kPanel<Real>> edge;
};

// Copies a matrix so that each panel is consecutive in memory. It pads the last one with zeros.
template <typename Real>
Panels<Real> PackPanels(MatrixView<Real> from, int64_t depth, int64_t columns, Real* to) {
  constexpr int64_t kWidth = kPanel<Real>;
  const int64_t whole = columns / kWidth * kWidth;
  if (whole < columns) std::fill_n(to + whole * depth, kWidth * depth, 0);
  if (from.column_stride != 1) {
    for (int64_t j = 0; j < columns; j += kWidth) {
      Transpose(from.From(0, j).data, from.column_stride, std::min(kWidth, columns - j), depth,
                to + j * depth, kWidth);
    }
  } else {
    Vectorised([=] {
      for (int64_t k = 0; k < depth; ++k) {
        const Real* row = from.From(k, 0).data;
        Real* line = to + k * kWidth;
        for (int64_t j = 0; j < whole; j += kWidth) {
          __builtin_prefetch(row + 4 * from.row_stride + j);
          std::memcpy(line + j * depth, row + j, kWidth * sizeof(Real));
        }
        for (int64_t j = whole; j < columns; ++j) line[whole * depth + j - whole] = row[j];
      }
    });
  }
  return {to, kWidth * depth, kWidth};
}

// Returns the part of a matrix that is to be fetched during `steps` panels of bands.
template <typename Real>
Lookahead LookaheadOf(MatrixView<Real> block, int64_t rows, int64_t columns, int64_t steps) {
  if (block.column_stride != 1) {
    std::swap(rows, columns);
    std::swap(block.row_stride, block.column_stride);
  }
  constexpr int64_t kBytes = sizeof(Real);
  const int64_t lines = rows * ((columns + kPanel<Real> - 1) / kPanel<Real>);
  return {reinterpret_cast<const char*>(block.data), columns > 0 ? rows : 0, columns * kBytes,
          block.row_stride * kBytes, (lines + steps - 1) / steps};
}

// Computes the `columns` that follow the whole panels of `block`, by way of `edge`.
template <typename Real>
void MultiplyEdge(PanelProduct<Real> block, int64_t columns, Real* edge) {
  Real* const result = block.result + block.panels * kPanel<Real>;
  block.right.data += block.panels * block.right.panel_stride;
  MultiplyPanels<Real>({block.rows, 1, block.depth, block.left, block.right, edge, kPanel<Real>});
  for (int64_t i = 0; i < block.rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      Real& element = result[i * block.result_stride + j];
      const Real chain = edge[i * kPanel<Real> + j];
      element = block.chain == Chain::kIsAdded ? chain + element : chain;
    }
  }
}

}  // namespace

template <typename Real>
void Multiply(const Product<Real>& product) {
  constexpr int64_t kBlockColumns = kBlockPanels * kPanel<Real>;
  thread_local const auto buffers = std::make_unique_for_overwrite<ProductBuffers<Real>>();
  for (int64_t j = 0; j < product.columns; j += kBlockColumns) {
    const int64_t columns = std::min(kBlockColumns, product.columns - j);
    for (int64_t k = 0; k < product.depth; k += kBlockDepth) {
      const int64_t depth = std::min(kBlockDepth, product.depth - k);
      const Panels<Real> right =
          PackPanels(product.right.From(k, j), depth, columns, buffers->right.data());
      const int64_t next_k = k + kBlockDepth < product.depth ? k + kBlockDepth : 0;
      const int64_t next_j = next_k > 0 ? j : j + columns;
      const int64_t next_depth = std::min(kBlockDepth, product.depth - next_k);
      const auto steps_in = [&](int64_t rows) {
        return RoundUp(rows, kBand) / kBand * std::max<int64_t>(columns / kPanel<Real>, 1);
      };
      std::array<Lookahead, 2> ahead = {
          LookaheadOf(product.right.From(next_k, next_j), next_depth,
                      std::min(kBlockColumns, product.columns - next_j), steps_in(product.rows))};
      for (int64_t i = 0; i < product.rows; i += kBlockRows) {
        const int64_t rows = std::min(kBlockRows, product.rows - i);
        const MatrixView<Real> from = product.left.From(i, k);
        const int64_t next_i = i + rows < product.rows ? i + rows : 0;
        ahead[1] = LookaheadOf(product.left.From(next_i, next_i > 0 ? k : next_k),
                               std::min(kBlockRows, product.rows - next_i),
                               next_i > 0 ? depth : next_depth, steps_in(rows));
        const PanelProduct<Real> block = {
            rows,
            columns / kPanel<Real>,
            depth,
            from.column_stride == 1
                ? Bands<Real>::RowMajor(from.data, from.row_stride)
                : PackBands(from.data, from.column_stride, rows, depth, buffers->left.data()),
            right,
            product.result + i * product.result_stride + j,
            product.result_stride,
            product.adds || k > 0 ? Chain::kIsAdded : Chain::kReplaces,
            ahead};
        MultiplyPanels(block);
        if (const int64_t rest = columns % kPanel<Real>; rest > 0)
          MultiplyEdge(block, rest, buffers->edge.data());
      }
    }
  }
}

template void Multiply(const Product<float>&);
template void Multiply(const Product<double>&);

}  // namespace lockstep
