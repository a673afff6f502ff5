#include "absl/cleanup/cleanup.h"
#include "tests/gpu_kernels/gpu.h"
#include "worker/engine/kernels/cuda/cuda_kernels.h"
#include "worker/engine/kernels/registry.h"

namespace lockstep {

std::vector<at::Tensor> WithGpuKernels(
    const std::function<std::vector<at::Tensor>(at::Device)>& work) {
  static const CudaKernels kKernels([]() -> cudaStream_t { return nullptr; },
                                    [](cudaError_t /*error*/) {});
  GpuKernelsOf(at::kCPU) = &kKernels;
  const absl::Cleanup restore = [] { GpuKernelsOf(at::kCPU) = nullptr; };
  return work(at::kCPU);
}

int64_t ManyElements() { return 20'001; }

}  // namespace lockstep
