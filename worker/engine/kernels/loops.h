// The loops behind kernels.h, over raw memory. `Real` is float or double, `Bits` an unsigned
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

// The same on device memory, but for sketches. Each call queues a kernel on `stream`, which is a
// cudaStream_t.
struct CudaLoops {
  template <typename Real>
  void FillRandom(Real* out, int64_t size, int64_t first, RandomKey key, Distribution of) const;
  template <typename Real>
  void BlockSquares(const Real* values, int64_t size, double* sums) const;
  void AddExactly(const double* terms, int64_t size, int64_t* words) const;
  void Roots(const int64_t* words, int64_t sums, double* roots) const;
  template <typename Bits>
  void Fingerprint(const Bits* values, int64_t size, int64_t first, uint64_t* sum) const;

  void* stream = nullptr;
};

}  // namespace lockstep

#define LOCKSTEP_INSTANTIATE_LOOPS(Loops)                                                    \
  template void Loops::FillRandom(float*, int64_t, int64_t, RandomKey, Distribution) const;  \
  template void Loops::FillRandom(double*, int64_t, int64_t, RandomKey, Distribution) const; \
  template void Loops::BlockSquares(const float*, int64_t, double*) const;                   \
  template void Loops::BlockSquares(const double*, int64_t, double*) const;                  \
  template void Loops::Fingerprint(const uint8_t*, int64_t, int64_t, uint64_t*) const;       \
  template void Loops::Fingerprint(const uint16_t*, int64_t, int64_t, uint64_t*) const;      \
  template void Loops::Fingerprint(const uint32_t*, int64_t, int64_t, uint64_t*) const;      \
  template void Loops::Fingerprint(const uint64_t*, int64_t, int64_t, uint64_t*) const
