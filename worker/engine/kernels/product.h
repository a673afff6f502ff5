// Multiplies fp32 matrices on one thread of a processor with AVX-512.
#pragma once

#include <cstdint>

namespace lockstep {

// A matrix in memory. One of its strides is 1.
struct MatrixView {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// Describes result = factor × left × right, where `left` is rows × depth and `right` is depth ×
// columns.
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;  // Must be positive.
  MatrixView left;
  MatrixView right;
  // The result is row-major.
  float* result;
  int64_t result_stride;
  float factor = 1;
  // Whether the scaled product is added to `result`, in place of overwriting it.
  bool adds = false;
};

// Whether this processor has the instructions that Multiply needs.
bool CanMultiply();

// Computes the product. Each element adds its terms in order, in groups of 256 that each start from
// 0. Its bits therefore depend only on its row of `left` and its column of `right`, and not on
// shapes, strides or alignment.
void Multiply(const Product& product);

}  // namespace lockstep
