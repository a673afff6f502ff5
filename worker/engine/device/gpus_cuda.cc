#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublas_v2.h>
#include <nccl.h>

#include <array>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "worker/engine/device/gpus.h"

// This is the only function of NVRTC that we call. Declaring it here saves installing the package
// with NVRTC's headers.
extern "C" int nvrtcVersion(int* major, int* minor);

namespace lockstep {
namespace {

// Each of these variables makes LibTorch, cuBLAS or cuDNN choose other kernels.
constexpr std::array kSteeringVariables = {"CUBLASLT_WORKSPACE_SIZE",
                                           "CUBLAS_EMULATE_DOUBLE_PRECISION",
                                           "CUBLAS_EMULATE_SINGLE_PRECISION",
                                           "CUBLAS_EMULATION_STRATEGY",
                                           "CUDNN_CONV_WSCAP_DBG",
                                           "CUDNN_ERRATA_JSON_FILE",
                                           "DISABLE_ADDMM_CUDA_LT",
                                           "TORCH_BLAS_PREFER_CUBLASLT",
                                           "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
                                           "TORCH_CUDNN_USE_HEURISTIC_MODE_B",
                                           "TORCH_CUDNN_V8_API_DISABLED",
                                           "TORCH_LINALG_PREFER_CUSOLVER"};

// Gives the versions of the libraries that are loaded, which may be newer than their headers.
std::string DescribeLibraries() {
  int runtime = 0;
  C10_CUDA_CHECK(cudaRuntimeGetVersion(&runtime));
  std::string text = absl::StrCat("CUDA ", runtime, ", cuBLAS ");
  for (const libraryPropertyType part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
    int number = 0;
    cublasGetProperty(part, &number);
    absl::StrAppend(&text, part == MAJOR_VERSION ? "" : ".", number);
  }
  // NVRTC compiles some of LibTorch's kernels as they are first used.
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  int major = 0;
  int minor = 0;
  nvrtcVersion(&major, &minor);
  absl::StrAppend(&text, ", cuDNN ", hooks.versionRuntimeCuDNN(), ", NVRTC ", major, ".", minor);
  for (const char* name : kSteeringVariables) {
    if (const char* value = std::getenv(name)) absl::StrAppend(&text, ", ", name, "=", value);
  }
  return text;
}

class CudaGpus final : public Gpus {
 public:
  absl::StatusOr<std::vector<std::string>> Describe() const override;
  std::string DescribeSoftware() const override;
  void Select(int index) const override;
  std::function<void()> Capture(const std::function<void()>& work) const override;
  GpuBytes Memory(int index) const override;
};

const CudaGpus kCudaGpus;
[[maybe_unused]] const Gpus* const kInstalled = HostGpus() = &kCudaGpus;

absl::StatusOr<std::vector<std::string>> CudaGpus::Describe() const {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::NotFoundError(absl::StrCat("CUDA finds no GPU: ", cudaGetErrorString(error)));
  }
  std::vector<std::string> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu = {};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, index));
    gpus.push_back(absl::StrCat(DescribeLibraries(), ", ", gpu.name, " with ",
                                gpu.multiProcessorCount, " SMs"));
  }
  return gpus;
}

std::string CudaGpus::DescribeSoftware() const {
  // A version stays 0 if its library cannot report it.
  int driver = 0;
  int nccl = 0;
  cudaDriverGetVersion(&driver);
  ncclGetVersion(&nccl);
  return absl::StrCat(
      driver == 0 ? "no driver"
                  : absl::StrCat("a driver for CUDA ", driver / 1000, ".", driver % 1000 / 10),
      ", NCCL ", nccl / 10000, ".", nccl / 100 % 100, ".", nccl % 100);
}

void CudaGpus::Select(int index) const {
  // LibTorch gives cuBLAS a workspace for each stream, which makes it repeat its bits. This
  // variable would change the workspace's size, and LibTorch would parse it anew for every product.
  unsetenv("CUBLAS_WORKSPACE_CONFIG");
  // Either of these two variables could turn TF32 on in spite of the settings below.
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

std::function<void()> CudaGpus::Capture(const std::function<void()>& work) const {
  // The graph allocates from a private pool, so the common pool must first release its unused
  // memory.
  c10::cuda::device_synchronize();
  c10::cuda::CUDACachingAllocator::emptyCache();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  // The default stream cannot be captured. Every other stream costs a cuBLAS workspace, so all
  // captures share one.
  static const c10::cuda::CUDAStream kStream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard guard(kStream);
  // The capture is thread-local, since other threads go on pinning input and monitoring NCCL.
  graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(absl::StrCat(
        "the step cannot be captured as a CUDA graph, so remove cuda_graphs: ", error.what()));
  }
  graph->capture_end();
  return [graph] { graph->replay(); };
}

GpuBytes CudaGpus::Memory(int index) const {
  const auto stats =
      c10::cuda::CUDACachingAllocator::getDeviceStats(static_cast<c10::DeviceIndex>(index));
  const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return {stats.allocated_bytes[all].peak, stats.reserved_bytes[all].peak,
          stats.allocated_bytes[all].current, stats.reserved_bytes[all].current, stats.num_ooms};
}

}  // namespace
}  // namespace lockstep
