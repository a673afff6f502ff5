#include <cuda_runtime.h>

#include <algorithm>

#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/loops.h"

namespace lockstep {
namespace {

constexpr int kThreads = 256;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;
static_assert(kLanes == 32, "a warp sums one block");

// Kernels stride over their work, so the grid may be smaller than it.
unsigned GridFor(int64_t threads) {
  return static_cast<unsigned>(std::clamp<int64_t>((threads + kThreads - 1) / kThreads, 1, 4096));
}

__device__ int64_t ThreadIndex() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ int64_t ThreadCount() { return int64_t{gridDim.x} * blockDim.x; }

template <Distribution::Kind kKind, typename Real>
__global__ void FillRandomKernel(Real* out, int64_t size, int64_t first, RandomKey key,
                                 Distribution of) {
  for (int64_t group = first / 4 + ThreadIndex(); 4 * group < first + size;
       group += ThreadCount()) {
    const RandomWords words = Philox(key, group);
    for (int i = 0; i < 4; ++i) {
      const int64_t at = 4 * group + i - first;
      if (at < 0 || at >= size) continue;
      out[at] = static_cast<Real>(
          Draw<kKind>(of, i < 2 ? words.w0 : words.w2, i < 2 ? words.w1 : words.w3, i % 2 == 1));
    }
  }
}

template <typename Real>
__global__ void BlockSquaresKernel(const Real* values, int64_t size, double* sums) {
  const int lane = threadIdx.x % kLanes;
  for (int64_t block = ThreadIndex() / kLanes; block * kBlock < size;
       block += ThreadCount() / kLanes) {
    double sum = 0;
    for (int64_t at = block * kBlock + lane; at < (block + 1) * kBlock && at < size; at += kLanes) {
      const double value = values[at];
      sum += value * value;
    }
    for (int half = kLanes / 2; half > 0; half /= 2) sum += __shfl_down_sync(kWholeWarp, sum, half);
    if (lane == 0) sums[block] = sum;
  }
}

__global__ void AddExactlyKernel(const double* terms, int64_t size, unsigned long long* words) {
  __shared__ unsigned long long own[kSumWords];
  if (threadIdx.x < kSumWords) own[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t at = ThreadIndex(); at < size; at += ThreadCount()) {
    SplitIntoWords(terms[at], [&](int word, uint32_t amount) { atomicAdd(own + word, amount); });
  }
  __syncthreads();
  if (threadIdx.x < kSumWords && own[threadIdx.x] != 0)
    atomicAdd(words + threadIdx.x, own[threadIdx.x]);
}

__global__ void RootsKernel(const int64_t* words, int64_t sums, double* roots) {
  for (int64_t i = ThreadIndex(); i < sums; i += ThreadCount())
    roots[i] = std::sqrt(ValueOfWords(words + i * kSumWords));
}

template <typename Bits>
__global__ void FingerprintKernel(const Bits* values, int64_t size, int64_t first,
                                  unsigned long long* total) {
  unsigned long long sum = 0;
  for (int64_t at = ThreadIndex(); at < size; at += ThreadCount()) {
    sum += HashElement(first + at, values[at]);
  }
  for (int half = kLanes / 2; half > 0; half /= 2) sum += __shfl_down_sync(kWholeWarp, sum, half);
  // Sums of integers do not depend on their order.
  if (threadIdx.x % kLanes == 0) atomicAdd(total, sum);
}

}  // namespace

template <typename Real>
void CudaLoops::FillRandom(Real* out, int64_t size, int64_t first, RandomKey key,
                           Distribution of) const {
  void (*const kernels[])(Real*, int64_t, int64_t, RandomKey, Distribution) = {
      FillRandomKernel<Distribution::kUniform, Real>, FillRandomKernel<Distribution::kNormal, Real>,
      FillRandomKernel<Distribution::kBernoulli, Real>,
      FillRandomKernel<Distribution::kIntegers, Real>};
  kernels[of.kind]<<<GridFor(size / 4 + 2), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      out, size, first, key, of);
}

template <typename Real>
void CudaLoops::BlockSquares(const Real* values, int64_t size, double* sums) const {
  const int64_t blocks = (size + kBlock - 1) / kBlock;
  BlockSquaresKernel<<<GridFor(blocks * kLanes), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      values, size, sums);
}

void CudaLoops::AddExactly(const double* terms, int64_t size, int64_t* words) const {
  AddExactlyKernel<<<GridFor(size), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      terms, size, reinterpret_cast<unsigned long long*>(words));
}

void CudaLoops::Roots(const int64_t* words, int64_t sums, double* roots) const {
  RootsKernel<<<GridFor(sums), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(words, sums,
                                                                                 roots);
}

template <typename Bits>
void CudaLoops::Fingerprint(const Bits* values, int64_t size, int64_t first, uint64_t* sum) const {
  FingerprintKernel<<<GridFor(size), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      values, size, first, reinterpret_cast<unsigned long long*>(sum));
}

LOCKSTEP_INSTANTIATE_LOOPS(CudaLoops);

}  // namespace lockstep
