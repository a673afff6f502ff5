// The CPU's loops behind kernels.h, over raw memory. `Real` is float or double, `Bits` an unsigned
// integer.
#pragma once

#include <cstdint>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

struct CpuLoops {
  template <typename Real>
  void FillRandom(Real* out, int64_t size, int64_t first, RandomKey key, Distribution of) const;
  template <typename Real>
  void BlockSquares(const Real* values, int64_t size, double* sums) const;
  // For the words of exact_sum.h.
  void AddExactly(const double* terms, int64_t size, int64_t* words) const;
  void Roots(const int64_t* words, int64_t sums, double* roots) const;
  // Adds to `sum`.
  template <typename Bits>
  void Fingerprint(const Bits* values, int64_t size, int64_t first, uint64_t* sum) const;
  template <typename Real>
  void Sketch(const Real* values, int64_t size, int64_t first, double* sums) const;
};

}  // namespace lockstep
