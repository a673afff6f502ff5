// Multiplies matrices of any size on one thread. `Real` is float or double.
#pragma once

#include <cstdint>

namespace lockstep {

// A matrix in memory. One of its strides is 1.
template <typename Real>
struct MatrixView {
  MatrixView From(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }

  const Real* data;
  int64_t row_stride;
  int64_t column_stride;
};

// Describes result = left × right, where `left` is rows × depth and `right` is depth × columns.
template <typename Real>
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;  // Must be positive.
  MatrixView<Real> left;
  MatrixView<Real> right;
  // The result is row-major.
  Real* result;
  int64_t result_stride;
  // Whether the product is added to `result`, in place of overwriting it.
  bool adds = false;
};

// Computes the product. Each element takes its terms in order, in groups of 256. A group is a chain
// of fused multiply-adds that starts from 0, and is then added to the element. So the element's
// bits depend only on its row of `left` and its column of `right`, and not on shapes, strides,
// alignment or the instruction set.
template <typename Real>
void Multiply(const Product<Real>& product);

}  // namespace lockstep
