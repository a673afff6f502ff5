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
// Unused rows after each packed panel, so that panels that are read together use different sets of
// the caches.
constexpr int64_t kPanelGap = 17;

template <typename Real>
struct ProductBuffers {
  alignas(64) std::array<Real, (kBlockDepth + kPanelGap) * kBlockPanels * kPanel<Real>> right;
  alignas(64) std::array<Real, kBlockDepth * kBlockRows> left;
  alignas(64) std::array<Real, kBlockRows * kPanel<Real>> edge;
};

// Copies a matrix so that each panel is consecutive in memory. It pads the last one with zeros.
template <typename Real>
Panels<Real> PackPanels(MatrixView<Real> from, int64_t depth, int64_t columns, Real* to) {
  constexpr int64_t kWidth = kPanel<Real>;
  const int64_t whole = columns / kWidth * kWidth;
  const int64_t height = depth + kPanelGap;
  if (whole < columns) std::fill_n(to + whole * height, kWidth * depth, 0);
  if (from.column_stride != 1) {
    for (int64_t j = 0; j < columns; j += kWidth) {
      Transpose(from.From(0, j).data, from.column_stride, std::min(kWidth, columns - j), depth,
                to + j * height, kWidth);
    }
  } else {
    Vectorised([=] {
      for (int64_t k = 0; k < depth; ++k) {
        const Real* row = from.From(k, 0).data;
        Real* line = to + k * kWidth;
        for (int64_t j = 0; j < whole; j += kWidth) {
          __builtin_prefetch(row + 4 * from.row_stride + j);
          std::memcpy(line + j * height, row + j, kWidth * sizeof(Real));
        }
        for (int64_t j = whole; j < columns; ++j) line[whole * height + j - whole] = row[j];
      }
    });
  }
  return {to, kWidth * height, kWidth};
}

// Copies a column-major block with no gaps between its columns. With a stride that is a large power
// of two, they would use only a few sets of the caches.
template <typename Real>
Bands<Real> PackColumns(MatrixView<Real> from, int64_t rows, int64_t depth, Real* to) {
  Vectorised([=] {
    for (int64_t k = 0; k < depth; ++k) {
      // A constant size lets the compiler inline the copy.
      if (rows == kBlockRows)
        std::memcpy(to + k * kBlockRows, from.From(0, k).data, kBlockRows * sizeof(Real));
      else
        std::copy_n(from.From(0, k).data, rows, to + k * kBlockRows);
    }
  });
  return {to, kBand, 1, kBlockRows};
}

// Returns the part of a matrix that is to be fetched by `calls` calls of FetchSome.
template <typename Real>
Lookahead LookaheadOf(MatrixView<Real> block, int64_t rows, int64_t columns, int64_t calls) {
  if (block.column_stride != 1) {
    std::swap(rows, columns);
    std::swap(block.row_stride, block.column_stride);
  }
  constexpr int64_t kBytes = sizeof(Real);
  const int64_t lines = rows * ((columns + kPanel<Real> - 1) / kPanel<Real>);
  return {reinterpret_cast<const char*>(block.data), columns > 0 ? rows : 0, columns * kBytes,
          block.row_stride * kBytes, (lines + calls - 1) / calls};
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
      const auto calls_in = [&](int64_t rows) {
        const int64_t panels = RoundUp(rows, kBand) / kBand * (columns / kPanel<Real>);
        return std::max<int64_t>(panels * depth / kFetchInterval, 1);
      };
      std::array<Lookahead, 2> ahead = {
          LookaheadOf(product.right.From(next_k, next_j), next_depth,
                      std::min(kBlockColumns, product.columns - next_j), calls_in(product.rows))};
      for (int64_t i = 0; i < product.rows; i += kBlockRows) {
        const int64_t rows = std::min(kBlockRows, product.rows - i);
        const MatrixView<Real> from = product.left.From(i, k);
        const int64_t next_i = i + rows < product.rows ? i + rows : 0;
        ahead[1] = LookaheadOf(product.left.From(next_i, next_i > 0 ? k : next_k),
                               std::min(kBlockRows, product.rows - next_i),
                               next_i > 0 ? depth : next_depth, calls_in(rows));
        const PanelProduct<Real> block = {
            rows,
            columns / kPanel<Real>,
            depth,
            from.column_stride == 1 ? Bands<Real>::RowMajor(from.data, from.row_stride)
                                    : PackColumns(from, rows, depth, buffers->left.data()),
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
