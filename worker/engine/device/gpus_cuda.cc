#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublas_v2.h>
#include <nccl.h>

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

std::string DescribeGpuSoftware() {
  // Each stays 0 if the library has no answer.
  int driver = 0;
  int nccl = 0;
  cudaDriverGetVersion(&driver);
  ncclGetVersion(&nccl);
  return absl::StrCat(
      driver == 0 ? "no driver"
                  : absl::StrCat("a driver for CUDA ", driver / 1000, ".", driver % 1000 / 10),
      ", NCCL ", nccl / 10000, ".", nccl / 100 % 100, ".", nccl % 100);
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

std::function<void()> RecordOnGpu(const std::function<void()>& work) {
  // The graph has a pool of its own, which can use only the memory that the common one gives up.
  c10::cuda::device_synchronize();
  c10::cuda::CUDACachingAllocator::emptyCache();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  // The default stream cannot be recorded.
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  // Other threads go on pinning input and watching NCCL.
  graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(
        absl::StrCat("the step cannot be recorded, so remove cuda_graphs: ", error.what()));
  }
  graph->capture_end();
  return [graph] { graph->replay(); };
}

GpuBytes GpuMemory(int index) {
  const auto stats =
      c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(index));
  const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {stats.allocated_bytes[all].peak, stats.allocated_bytes[all].current,
          stats.reserved_bytes[all].current};
}

}  // namespace lockstep
