// The devices, which claim to be H100s, and the launch of kernels, which do nothing.
#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <utility>

#include "tests/dry_gpu/gpu.h"
#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {
namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

// This is a stack, as computing the arguments of one launch may launch other kernels.
thread_local std::vector<Configuration> configurations;

cudaDeviceProp Properties() {
  cudaDeviceProp h100 = {};
  std::strcpy(h100.name, "Dry GPU");  // NOLINT(clang-analyzer-security.insecureAPI.strcpy)
  h100.major = 9;
  h100.totalGlobalMem = static_cast<size_t>(settings().mib) << 20;
  h100.multiProcessorCount = 132;
  h100.warpSize = 32;
  h100.maxThreadsPerBlock = h100.maxThreadsDim[0] = h100.maxThreadsDim[1] = 1024;
  h100.maxThreadsDim[2] = 64;
  h100.maxGridSize[0] = INT32_MAX;
  h100.maxGridSize[1] = h100.maxGridSize[2] = 65535;
  h100.maxThreadsPerMultiProcessor = 2048;
  h100.maxBlocksPerMultiProcessor = 32;
  h100.sharedMemPerBlock = 48 << 10;
  h100.sharedMemPerBlockOptin = 227 << 10;
  h100.sharedMemPerMultiprocessor = 228 << 10;
  h100.regsPerBlock = h100.regsPerMultiprocessor = 64 << 10;
  h100.l2CacheSize = 50 << 20;
  h100.unifiedAddressing = 1;
  return h100;
}

cudaError_t LaunchKernel(dim3 grid, dim3 block, cudaStream_t stream) {
  const unsigned threads = block.x * block.y * block.z;
  if (std::min({grid.x, grid.y, grid.z, threads}) == 0 || grid.x > INT32_MAX ||
      std::max(grid.y, grid.z) > 65535 || threads > 1024)
    return Fail(cudaErrorInvalidConfiguration);
  const Lock lock;
  return Launch(StreamOf(stream));
}

// The spy needs LibTorch, which only some of the programs that preload this library have.
void LoadSpy() {
  Dl_info self = {};
  dladdr(reinterpret_cast<void*>(&LoadSpy), &self);
  if (dlopen(std::filesystem::path(self.dli_fname).replace_filename("spy.so").c_str(), RTLD_NOW) ==
      nullptr)
    Find("set-up", dlerror());
}

}  // namespace

// Stands in for every CUDA function that LibTorch imports and that no file here defines.
STAND_IN int DryGpuSucceed() { return 0; }

STAND_IN cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings().count;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaGetDevice(int* device) {
  static std::once_flag spy;
  std::call_once(spy, LoadSpy);
  *device = this_thread().device;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= settings().count) return Fail(cudaErrorInvalidDevice);
  const Lock lock;
  this_thread().device = device;
  StreamOf(nullptr);
  if (gpu().default_streams.size() > 1)
    Find("second context", "the process uses two GPUs, and takes memory on both");
  return cudaSuccess;
}

STAND_IN cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaPeekAtLastError() { return this_thread().error; }
STAND_IN cudaError_t cudaGetLastError() { return std::exchange(this_thread().error, cudaSuccess); }

STAND_IN cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = Properties();
  properties->pciBusID = device;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  static const cudaDeviceProp kH100 = Properties();
  static const auto& kKnown = *new std::map<cudaDeviceAttr, size_t>{
      {cudaDevAttrComputeCapabilityMajor, kH100.major},
      {cudaDevAttrMaxGridDimX, kH100.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, kH100.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, kH100.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, kH100.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kH100.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kH100.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxThreadsPerBlock, kH100.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, kH100.maxThreadsPerMultiProcessor},
      {cudaDevAttrMultiProcessorCount, kH100.multiProcessorCount},
      {cudaDevAttrWarpSize, kH100.warpSize}};
  *value = kKnown.contains(attribute) ? static_cast<int>(kKnown.at(attribute)) : 0;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "0000:%02x:00.0", device);
  return cudaSuccess;
}

STAND_IN cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  *can = 0;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->binaryVersion = attributes->ptxVersion = 90;
  return cudaSuccess;
}

STAND_IN cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* /*kernel*/, int threads, size_t /*shared_bytes*/, unsigned /*flags*/) {
  *blocks = std::clamp(2048 / std::max(threads, 1), 1, 32);
  return cudaSuccess;
}

STAND_IN cudaError_t cudaLaunchKernel(const void* /*kernel*/, dim3 grid, dim3 block,
                                      void** /*arguments*/, size_t /*shared_bytes*/,
                                      cudaStream_t stream) {
  return LaunchKernel(grid, block, stream);
}

STAND_IN cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* /*kernel*/,
                                         void** /*arguments*/) {
  return LaunchKernel(launch->gridDim, launch->blockDim, launch->stream);
}

// nvcc turns kernel<<<...>>>() into these.
// NOLINTBEGIN(bugprone-reserved-identifier)
STAND_IN unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                              cudaStream_t stream) {
  configurations.push_back({grid, block, shared_bytes, stream});
  return 0;
}

STAND_IN cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                                cudaStream_t* stream) {
  const Configuration& last = configurations.back();
  std::tie(*grid, *block, *shared_bytes, *stream) =
      std::tie(last.grid, last.block, last.shared_bytes, last.stream);
  configurations.pop_back();
  return cudaSuccess;
}

STAND_IN cudaError_t __cudaLaunchKernel(const void* /*kernel*/, dim3 grid, dim3 block,
                                        void** /*arguments*/, size_t /*shared_bytes*/,
                                        cudaStream_t stream) {
  return LaunchKernel(grid, block, stream);
}
// NOLINTEND(bugprone-reserved-identifier)

// The driver. LibTorch opens it by the name that this library has.
STAND_IN CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  const Lock lock;
  *flags = 0;
  *is_active = gpu().default_streams.contains(device) ? 1 : 0;
  return CUDA_SUCCESS;
}

STAND_IN CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&gpu());
  return CUDA_SUCCESS;
}

STAND_IN CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule /*module*/,
                                      const char* /*name*/) {
  *kernel = reinterpret_cast<CUfunction>(&gpu());
  return CUDA_SUCCESS;
}

STAND_IN CUresult cuLaunchKernel(CUfunction /*kernel*/, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned /*shared_bytes*/, CUstream stream,
                                 void** /*arguments*/, void** /*extra*/) {
  return static_cast<CUresult>(
      LaunchKernel({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, stream));
}

// NOLINTNEXTLINE(google-runtime-int)
STAND_IN cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                                      unsigned /*version*/,
                                                      unsigned long long /*flags*/,
                                                      cudaDriverEntryPointQueryResult* result) {
  void* own = dlsym(RTLD_DEFAULT, name);
  *function = own != nullptr ? own : reinterpret_cast<void*>(&DryGpuSucceed);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // namespace lockstep::dry_gpu
