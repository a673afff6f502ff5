// Loops over a row for the CPU's vector instructions, to be called within Vectorised.
#pragma once

#include <array>
#include <cstdint>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// Calls body(i) for each i below `size`. No call may write what another reads.
template <typename Body>
void ForLanes(int64_t size, Body body) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) body(i);
}

template <int kHalf, typename Real, typename Join>
void JoinHalves(std::array<Real, kLanes>& lanes, Join join) {
  ForLanes(kHalf, [&](int64_t lane) { lanes[lane] = join(lanes[lane], lanes[lane + kHalf]); });
  if constexpr (kHalf > 1) JoinHalves<kHalf / 2>(lanes, join);
}

// Joins term(i) for each i below `size`, in the fixed order that formulas.h describes at kLanes.
template <typename Real, typename Term, typename Join>
Real ReduceByLanes(int64_t size, Real start, Term term, Join join) {
  std::array<Real, kLanes> lanes;
  lanes.fill(start);
  int64_t first = 0;
  const auto take = [&](int64_t lane) { lanes[lane] = join(lanes[lane], term(first + lane)); };
  for (; first + kLanes <= size; first += kLanes) {
#pragma GCC ivdep
    for (int64_t lane = 0; lane < kLanes; ++lane) take(lane);
  }
  ForLanes(size - first, take);
  JoinHalves<kLanes / 2>(lanes, join);
  return lanes[0];
}

template <typename Real, typename Term>
Real SumByLanes(int64_t size, Term term) {
  return ReduceByLanes<Real>(size, 0, term, [](Real a, Real b) { return a + b; });
}

}  // namespace lockstep
