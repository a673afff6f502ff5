// Compiles the CUDA kernels for the CPU against emulation/, and sends CPU tensors to them.
#include "absl/cleanup/cleanup.h"
#include "tests/gpu_kernels/gpu.h"
#include "worker/engine/kernels/cuda/cuda_kernels.h"
#include "worker/engine/kernels/registry.h"

// NOLINTBEGIN(bugprone-suspicious-include)
#include "worker/engine/kernels/cuda/loops.cu"
#include "worker/engine/kernels/cuda/rows.cu"
// NOLINTEND(bugprone-suspicious-include)

namespace lockstep {

void WithGpuKernels(const std::function<void(c10::Device)>& work) {
  static const CudaKernels kKernels([]() -> cudaStream_t { return nullptr; },
                                    [](cudaError_t /*error*/) {});
  GpuKernelsOf(c10::kCPU) = &kKernels;
  const absl::Cleanup restore = [] { GpuKernelsOf(c10::kCPU) = nullptr; };
  work(c10::kCPU);
}

int64_t ManyElements() { return 20'001; }

}  // namespace lockstep
