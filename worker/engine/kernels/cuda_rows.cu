#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>

#include "worker/engine/kernels/rows.h"

namespace lockstep {
namespace {

constexpr int kThreads = 256;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;
static_assert(kLanes == 32, "a warp takes one row");

// The kernels are for host and device alike, so these are too, but only the device calls them.
struct Warp {
  int lane;

  template <typename Body>
  LOCKSTEP_FORMULA void Each(int64_t size, Body body) const {
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int64_t i = lane; i < size; i += kLanes) body(i);
  }

  template <typename Term, typename Join>
  LOCKSTEP_FORMULA float Fold(int64_t size, float value, Term term, Join join) const {
    Each(size, [&](int64_t i) { value = join(value, term(i)); });
#ifdef __CUDA_ARCH__
    for (int half = kLanes / 2; half > 0; half /= 2)
      value = join(value, __shfl_down_sync(kWholeWarp, value, half));
    value = __shfl_sync(kWholeWarp, value, 0);
#endif
    return value;
  }

  template <typename Term>
  LOCKSTEP_FORMULA float Sum(int64_t size, Term term) const {
    return Fold(size, 0, term, [](float a, float b) { return a + b; });
  }

  template <typename Term>
  LOCKSTEP_FORMULA float Max(int64_t size, Term term) const {
    return Fold(size, -FLT_MAX, term, [](float a, float b) { return b > a ? b : a; });
  }
};

template <typename Kernel>
__global__ void RowsKernel(const Kernel kernel, int64_t rows) {
  constexpr int kWarps = kThreads / kLanes;
  const Warp warp = {static_cast<int>(threadIdx.x % kLanes)};
  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kLanes; row < rows;
       row += int64_t{gridDim.x} * kWarps)
    kernel(warp, row);
}

}  // namespace

template <typename Kernel>
void RunRowsOnGpu(const Kernel& kernel, int64_t rows, void* stream) {
  const auto blocks =
      static_cast<unsigned>(std::min<int64_t>(rows * kLanes / kThreads + 1, 1 << 16));
  RowsKernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(kernel, rows);
}

#define INSTANTIATE(Kernel) template void RunRowsOnGpu(const Kernel&, int64_t, void*);
LOCKSTEP_FOR_EACH_ROW_KERNEL(INSTANTIATE)

}  // namespace lockstep
