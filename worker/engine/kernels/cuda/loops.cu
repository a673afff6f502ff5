// The kernels that work on flat segments. Each segment gets one row of the grid, whose blocks
// stride over its elements.
#include <algorithm>

#include "worker/engine/kernels/cuda/cuda_kernels.h"
#include "worker/engine/kernels/exact_sum.h"

namespace lockstep {
namespace {

// The type that CUDA's atomics take.
using Word = unsigned long long;

struct Segments {
  Segment items[kSegmentsPerLaunch];
};
static_assert(sizeof(Segments) + 2 * sizeof(void*) <= 4096);

// Returns the number of blocks for `threads` threads, but no more than fill an H100 once.
unsigned BlocksFor(int64_t threads) {
  return static_cast<unsigned>(std::clamp<int64_t>((threads + kThreads - 1) / kThreads, 1, 1056));
}

// Splits the segments into batches that fit in one launch, and calls `launch(batch, grid, first)`
// for each. The grid has a thread for every `stride` elements.
template <typename LaunchBatch>
void InBatches(std::span<const Segment> segments, int64_t stride, LaunchBatch launch) {
  for (size_t first = 0; first < segments.size(); first += kSegmentsPerLaunch) {
    const size_t count = std::min<size_t>(kSegmentsPerLaunch, segments.size() - first);
    Segments batch = {};
    int64_t longest = 0;
    for (size_t i = 0; i < count; ++i) {
      batch.items[i] = segments[first + i];
      longest = std::max(longest, batch.items[i].size);
    }
    launch(batch, dim3(BlocksFor(longest / stride), static_cast<unsigned>(count)), first);
  }
}

__device__ int64_t ThreadIndex() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ int64_t ThreadCount() { return int64_t{gridDim.x} * blockDim.x; }

template <typename Element>
__device__ Element& At(const Segment& segment, int64_t index) {
  return static_cast<Element*>(segment.data)[index];
}

__device__ uint64_t BitsAt(const Segment& segment, int64_t index) {
  if (segment.element_bytes == 4) return At<uint32_t>(segment, index);
  if (segment.element_bytes == 8) return At<uint64_t>(segment, index);
  return segment.element_bytes == 2 ? At<uint16_t>(segment, index) : At<uint8_t>(segment, index);
}

// Returns the value of an fp32 or fp64 element from its bits.
__device__ double ValueOf(const Segment& segment, uint64_t bits) {
  return segment.element_bytes == 8 ? BitsAs<double>(bits)
                                    : BitsAs<float>(static_cast<uint32_t>(bits));
}

// A thread fills four elements, which share their random words unless a stripe ends among them.
template <Distribution::Kind kKind>
__global__ void FillRandomKernel(Segment out, IndexMap outer, RandomKey key, Distribution of) {
  for (int64_t begin = 4 * ThreadIndex(); begin < out.size; begin += 4 * ThreadCount()) {
    int64_t group = -1;
    RandomWords words = {};
    for (int64_t at = begin; at < begin + 4 && at < out.size; ++at) {
      const int64_t index = out.first + outer.InTensor(out.map.InTensor(at));
      if (index / 4 != group) words = Philox(key, group = index / 4);
      const bool is_early = index % 4 < 2;
      const double value = Draw<kKind>(of, is_early ? words.w0 : words.w2,
                                       is_early ? words.w1 : words.w3, index % 2 == 1);
      if (out.element_bytes == 8) {
        At<double>(out, at) = value;
      } else {
        At<float>(out, at) = static_cast<float>(value);
      }
    }
  }
}

// A warp takes kBlock elements at a time, and adds their squares in a fixed order. All other sums
// are of integers, so the order of the atomics does not matter.
__global__ void MeasureKernel(const __grid_constant__ Segments batch, Word* fingerprints,
                              Word* words) {
  __shared__ Word own[kSumWords];
  const Segment segment = batch.items[blockIdx.y];
  if (threadIdx.x < kSumWords) own[threadIdx.x] = 0;
  __syncthreads();
  const int64_t lane = threadIdx.x % kLanes;
  Word hashes = 0;
  for (int64_t begin = ThreadIndex() / kLanes * kBlock; begin < segment.size;
       begin += ThreadCount() / kLanes * kBlock) {
    double squares = 0;
    for (int64_t at = begin + lane; at < begin + kBlock && at < segment.size; at += kLanes) {
      const uint64_t bits = BitsAt(segment, at);
      if (segment.fingerprint >= 0)
        hashes += HashElement(segment.map.InTensor(segment.first + at), bits);
      squares += ValueOf(segment, bits) * ValueOf(segment, bits);
    }
    for (int half = kLanes / 2; half > 0; half /= 2)
      squares += __shfl_down_sync(kWholeWarp, squares, half);
    if (lane == 0 && segment.norm >= 0)
      SplitIntoWords(squares,
                     [&](int word, uint32_t amount) { atomicAdd(own + word, Word{amount}); });
  }
  for (int half = kLanes / 2; half > 0; half /= 2)
    hashes += __shfl_down_sync(kWholeWarp, hashes, half);
  if (lane == 0 && hashes != 0) atomicAdd(fingerprints + segment.fingerprint, hashes);
  __syncthreads();
  if (threadIdx.x < kSumWords && own[threadIdx.x] != 0)
    atomicAdd(words + int64_t{segment.norm} * kSumWords + threadIdx.x, own[threadIdx.x]);
}

__global__ void RootsKernel(const int64_t* words, int64_t sums, double* roots) {
  for (int64_t i = ThreadIndex(); i < sums; i += ThreadCount())
    roots[i] = std::sqrt(ValueOfWords(words + i * kSumWords));
}

// Each thread keeps one sum of the sketch, and looks for its element in each block of the tensor.
__global__ void SketchKernel(const __grid_constant__ Segments batch, double* terms) {
  const Segment segment = batch.items[blockIdx.y];
  const IndexMap map = segment.map;
  const int64_t last = map.InTensor(segment.first + segment.size - 1) / kSketchSize;
  double sum = 0;
  for (int64_t block = map.InTensor(segment.first) / kSketchSize + blockIdx.x; block <= last;
       block += gridDim.x) {
    const auto i = static_cast<int64_t>((threadIdx.x - SketchWord(block, 2)) % kSketchSize);
    const int64_t index = block * kSketchSize + i;
    const int64_t in_stripe = index % map.period - map.begin;
    const int64_t at = index / map.period * map.width + in_stripe - segment.first;
    if (in_stripe < 0 || in_stripe >= map.width || at < 0 || at >= segment.size) continue;
    const double value = ValueOf(segment, BitsAt(segment, at));
    sum += (SketchWord(block, i < 64 ? 0 : 1) >> i % 64 & 1) != 0 ? -value : value;
  }
  terms[(int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * kSketchSize + threadIdx.x] = sum;
}

__global__ void ScaleKernel(const __grid_constant__ Segments batch, const double* factor) {
  const Segment segment = batch.items[blockIdx.y];
  const double by = *factor;
  if (by == 1) return;
  for (int64_t at = ThreadIndex(); at < segment.size; at += ThreadCount()) {
    if (segment.element_bytes == 8) {
      At<double>(segment, at) *= by;
    } else {
      At<float>(segment, at) *= static_cast<float>(by);
    }
  }
}

// Each thread starts four loads before it stores, to hide their latency.
__global__ void PackKernel(const __grid_constant__ Segments batch, float* flat) {
  const Segment segment = batch.items[blockIdx.y];
  for (int64_t begin = ThreadIndex(); begin < segment.size; begin += 4 * ThreadCount()) {
    float values[4] = {};
    for (int i = 0; i < 4; ++i) {
      const int64_t at = begin + i * ThreadCount();
      if (at < segment.size && segment.data != nullptr)
        values[i] =
            segment.element_bytes == 2 ? Load(At<Bf16>(segment, at)) : At<float>(segment, at);
    }
    for (int i = 0; i < 4; ++i) {
      const int64_t at = begin + i * ThreadCount();
      if (at < segment.size) flat[segment.first + at] = values[i];
    }
  }
}

}  // namespace

void CudaKernels::FillRandom(const Segment& out, IndexMap outer, RandomKey key,
                             Distribution of) const {
  void (*const kernels[])(Segment, IndexMap, RandomKey, Distribution) = {
      FillRandomKernel<Distribution::kUniform>, FillRandomKernel<Distribution::kNormal>,
      FillRandomKernel<Distribution::kBernoulli>, FillRandomKernel<Distribution::kIntegers>};
  Launch(kernels[of.kind], BlocksFor(out.size / 4), kThreads, out, outer, key, of);
}

void CudaKernels::Measure(std::span<const Segment> segments, uint64_t* fingerprints,
                          int64_t* words) const {
  InBatches(segments, kBlock / kLanes, [&](const Segments& batch, dim3 grid, size_t) {
    Launch(MeasureKernel, grid, kThreads, batch, reinterpret_cast<Word*>(fingerprints),
           reinterpret_cast<Word*>(words));
  });
}

void CudaKernels::Roots(const int64_t* words, int64_t sums, double* roots) const {
  Launch(RootsKernel, BlocksFor(sums), kThreads, words, sums, roots);
}

void CudaKernels::Sketch(std::span<const Segment> segments, double* terms) const {
  InBatches(segments, 1, [&](const Segments& batch, dim3 grid, size_t first) {
    Launch(SketchKernel, dim3(kSketchTerms, grid.y), kSketchSize, batch,
           terms + first * kSketchTerms * kSketchSize);
  });
}

void CudaKernels::Scale(std::span<const Segment> segments, const double* factor) const {
  InBatches(segments, 4, [&](const Segments& batch, dim3 grid, size_t) {
    Launch(ScaleKernel, grid, kThreads, batch, factor);
  });
}

void CudaKernels::Pack(std::span<const Segment> segments, float* flat) const {
  InBatches(segments, 4, [&](const Segments& batch, dim3 grid, size_t) {
    Launch(PackKernel, grid, kThreads, batch, flat);
  });
}

}  // namespace lockstep
