// Registers our CUDA kernels, and our deterministic replacements for LibTorch's, when the program
// loads.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "worker/engine/kernels/cuda/cuda_kernels.h"
#include "worker/engine/kernels/deterministic.h"
#include "worker/engine/kernels/registry.h"

namespace lockstep {
namespace {

[[maybe_unused]] const bool kIsInstalled = [] {
  static const CudaKernels kKernels([] { return c10::cuda::getCurrentCUDAStream().stream(); },
                                    [](cudaError_t error) { C10_CUDA_CHECK(error); });
  GpuKernelsOf(c10::kCUDA) = &kKernels;
  InstallDeterministicKernels(c10::DispatchKey::CUDA);
  return true;
}();

}  // namespace
}  // namespace lockstep
