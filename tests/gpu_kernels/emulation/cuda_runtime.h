// Emulates as much of CUDA C++ as our kernels use, so that a plain C++ compiler can build them.
// Blocks run one after another.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,google-explicit-constructor)
#define __global__
#define __device__
#define __grid_constant__
#define __shared__ static

struct dim3 {
  dim3(unsigned columns = 1, unsigned rows = 1) : x(columns), y(rows) {}

  unsigned x, y;
};

inline dim3 gridDim, blockDim, blockIdx, threadIdx;

using cudaError_t = int;
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

void __syncthreads();
uint64_t ShuffleDown(uint64_t bits, int distance);
void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <typename Value>
Value __shfl_down_sync(unsigned /*lanes*/, Value value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = ShuffleDown(bits, distance);
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

template <typename Value>
void atomicAdd(Value* sum, Value term) {
  *sum += term;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  RunGrid(*config, [&] { kernel(arguments...); });
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,google-explicit-constructor)
