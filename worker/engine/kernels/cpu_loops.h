// The CPU's implementation of kernels.h, over raw memory. `Real` is float or double, and `Bits` is
// an unsigned integer. `first` is the index, in the whole tensor, of the first element given.
#pragma once

#include <cstdint>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

struct CpuLoops {
  template <typename Real>
  void FillRandom(Real* out, int64_t size, int64_t first, RandomKey key, Distribution of) const;
  // Writes the sum of squares of each block of kBlock elements. The last block may be short.
  template <typename Real>
  void BlockSquares(const Real* values, int64_t size, double* sums) const;
  // Adds the terms to an exact sum, whose `words` are described in exact_sum.h.
  void AddExactly(const double* terms, int64_t size, int64_t* words) const;
  // Writes the square roots of `sums` consecutive exact sums.
  void Roots(const int64_t* words, int64_t sums, double* roots) const;
  // Adds the elements' hashes to `sum`, modulo 2^64.
  template <typename Bits>
  void Fingerprint(const Bits* values, int64_t size, int64_t first, uint64_t* sum) const;
  // Adds the elements to the kSketchSize `sums` of a sketch.
  template <typename Real>
  void Sketch(const Real* values, int64_t size, int64_t first, double* sums) const;
};

}  // namespace lockstep
