#include <array>
#include <limits>

#include "worker/engine/kernels/rows.h"
#include "worker/engine/kernels/vectorised.h"

namespace lockstep {
namespace {

struct CpuLanes {
  // No kernel writes what another element of the row reads.
  template <typename Body>
  void Each(int64_t size, Body body) const {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) body(i);
  }

  template <typename Term, typename Join>
  float Fold(int64_t size, float start, Term term, Join join) const {
    std::array<float, kLanes> lanes;
    lanes.fill(start);
    int64_t first = 0;
    for (; first + kLanes <= size; first += kLanes)
      Each(kLanes, [&](int64_t lane) { lanes[lane] = join(lanes[lane], term(first + lane)); });
    Each(size - first, [&](int64_t lane) { lanes[lane] = join(lanes[lane], term(first + lane)); });
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] = join(lanes[lane], lanes[lane + half]);
    }
    return lanes[0];
  }

  template <typename Term>
  float Sum(int64_t size, Term term) const {
    return Fold(size, 0, term, [](float a, float b) { return a + b; });
  }

  template <typename Term>
  float Max(int64_t size, Term term) const {
    return Fold(size, std::numeric_limits<float>::lowest(), term,
                [](float a, float b) { return b > a ? b : a; });
  }
};

// By value, so that the compiler knows that no store changes the kernel's own fields.
template <typename Kernel>
VECTORISED void Run(const Kernel kernel, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) kernel(CpuLanes(), row);
}

}  // namespace

template <typename Kernel>
void RunRowsOnCpu(const Kernel& kernel, int64_t begin, int64_t end) {
  Run(kernel, begin, end);
}

#define INSTANTIATE(Kernel) template void RunRowsOnCpu(const Kernel&, int64_t, int64_t);
LOCKSTEP_FOR_EACH_ROW_KERNEL(INSTANTIATE)

}  // namespace lockstep
