#pragma once

#include <cuda_runtime.h>

#include "worker/engine/kernels/gpu_kernels.h"

namespace lockstep {

// Launches our kernels through the CUDA runtime. It does not use LibTorch, so the same object code
// works with every version of LibTorch.
class CudaKernels final : public GpuKernels {
 public:
  // `stream` returns the current stream. `check` gets the result of each launch, and throws if that
  // is an error.
  CudaKernels(cudaStream_t (*stream)(), void (*check)(cudaError_t))
      : stream_(stream), check_(check) {}

  void FillRandom(const Segment& out, IndexMap outer, RandomKey key,
                  Distribution of) const override;
  void Measure(std::span<const Segment> segments, uint64_t* fingerprints,
               int64_t* words) const override;
  void Roots(const int64_t* words, int64_t sums, double* roots) const override;
  void Sketch(std::span<const Segment> segments, double* terms) const override;
  void Scale(std::span<const Segment> segments, const double* factor) const override;
  void Pack(std::span<const Segment> segments, float* flat) const override;
  void RunRows(const RowKernel& kernel, int64_t rows, int64_t width) const override;

  template <typename... Parameters, typename... Arguments>
  void Launch(void (*kernel)(Parameters...), dim3 blocks, unsigned threads,
              Arguments... arguments) const {
    cudaLaunchConfig_t config = {};
    config.gridDim = blocks;
    config.blockDim = threads;
    config.stream = stream_();
    check_(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  cudaStream_t (*stream_)();
  void (*check_)(cudaError_t);
};

inline constexpr int kThreads = 256;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
static_assert(kLanes == 32, "a warp holds the lanes of a sum");

}  // namespace lockstep
