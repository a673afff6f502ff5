#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <cublas_v2.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "worker/engine/device/gpus.h"

namespace lockstep {

absl::StatusOr<std::vector<std::string>> DescribeGpus() {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::NotFoundError(absl::StrCat("CUDA finds no GPU: ", cudaGetErrorString(error)));
  }
  int runtime = 0;
  C10_CUDA_CHECK(cudaRuntimeGetVersion(&runtime));
  std::string cublas;
  for (const libraryPropertyType part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
    int number = 0;
    cublasGetProperty(part, &number);
    absl::StrAppend(&cublas, cublas.empty() ? "" : ".", number);
  }
  std::vector<std::string> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu = {};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, index));
    gpus.push_back(absl::StrCat("CUDA ", runtime, ", cuBLAS ", cublas, ", cuDNN ",
                                at::detail::getCUDAHooks().versionCuDNN(), ", ", gpu.name, " with ",
                                gpu.multiProcessorCount, " SMs"));
  }
  return gpus;
}

void SelectGpu(int index) {
  // cuBLAS repeats its bits only with a fixed workspace, whose size may change them.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/1);
  // Either would override the settings below.
  unsetenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE");
  setenv("NVIDIA_TF32_OVERRIDE", "0", /*replace=*/1);
  at::Context& context = at::globalContext();
  context.lazyInitDevice(c10::kCUDA);
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  context.setBenchmarkCuDNN(false);
  context.setDeterministicCuDNN(true);
  context.setAllowTF32CuBLAS(false);
  context.setAllowTF32CuDNN(false);
  context.setSDPUseCuDNN(false);
}

GpuBytes GpuMemory(int index) {
  const auto stats =
      c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(index));
  const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {stats.allocated_bytes[all].peak, stats.allocated_bytes[all].current,
          stats.reserved_bytes[all].current};
}

}  // namespace lockstep
