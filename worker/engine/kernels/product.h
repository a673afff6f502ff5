// The product of fp32 matrices on one thread of a processor with AVX-512.
#pragma once

#include <cstdint>

namespace lockstep {

// A matrix in memory. One of its strides is 1.
struct MatrixView {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;  // Above 0.
  MatrixView left;
  MatrixView right;
  // Row-major.
  float* result;
  int64_t result_stride;
  float factor = 1;
  // Whether the product, times the factor, is added to what `result` has.
  bool adds = false;
};

bool CanMultiply();

// Each element adds its terms in order, in runs of 256 that each start from 0. So its bits follow
// from its row and column alone, and not from shapes, strides or alignment.
void Multiply(const Product& product);

}  // namespace lockstep
