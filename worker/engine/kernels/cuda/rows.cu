// Runs the kernels of rows.h with a block for each row. Where a row's size and addresses allow it,
// a thread loads and stores four elements in one instruction.
#include <algorithm>
#include <bit>
#include <cfloat>

#include "worker/engine/kernels/cuda/cuda_kernels.h"

namespace lockstep {
namespace {

// The number of terms of a sum that a block holds in shared memory at a time.
constexpr int kTile = 2048;

template <typename Real, int kCount>
struct alignas(kCount * sizeof(Real)) Vector {
  Real items[kCount];
};

template <int kCount, typename Real>
LOCKSTEP_FORMULA Vector<Real, kCount> LoadVector(const Real* from) {
  return *reinterpret_cast<const Vector<Real, kCount>*>(from);
}

// Stores value(0), value(1) and so on.
template <int kCount, typename Real, typename Value>
LOCKSTEP_FORMULA void StoreVector(Real* to, Value value) {
  Vector<Real, kCount> results;
  for (int j = 0; j < kCount; ++j) Store(value(j), results.items[j]);
  *reinterpret_cast<Vector<Real, kCount>*>(to) = results;
}

template <int kValue>
struct Count {
  static constexpr int kCount = kValue;
};

// Some or all of a block's threads, which act as the `lanes` of rows.h. Sum and Max need the whole
// block.
struct Threads {
  int own;
  int count;
  float* terms;  // kTile of them, in shared memory.

  // Calls `body(Count, i)` for each vector of a row that this thread handles. `arrays` must list
  // every array that `body` touches, as their alignment decides the vectors' width.
  template <typename Body, typename... Real>
  LOCKSTEP_FORMULA void EachVector(int64_t size, Body body, const Real*... arrays) const {
    if (size % 4 == 0 && ((reinterpret_cast<uintptr_t>(arrays) % (4 * sizeof(Real)) == 0) && ...)) {
      for (int64_t i = 4 * own; i < size; i += 4 * count) body(Count<4>(), i);
    } else {
      for (int64_t i = own; i < size; i += count) body(Count<1>(), i);
    }
  }

  template <typename Out, typename Formula, typename... In>
  LOCKSTEP_FORMULA void Map(int64_t size, Out* out, Formula formula, const In*... in) const {
    EachVector(
        size,
        [&](auto width, int64_t i) {
          MapVector<decltype(width)::kCount>(i, out, formula,
                                             LoadVector<decltype(width)::kCount>(in + i)...);
        },
        out, in...);
  }

  template <typename Out, typename Formula, typename... In>
  LOCKSTEP_FORMULA void MapTwo(int64_t size, Out* first, Out* second, Formula formula,
                               const In*... in) const {
    EachVector(
        size,
        [&](auto width, int64_t i) {
          MapVectorToTwo<decltype(width)::kCount>(i, first, second, formula,
                                                  LoadVector<decltype(width)::kCount>(in + i)...);
        },
        first, second, in...);
  }

  template <typename Body>
  LOCKSTEP_FORMULA void Once(Body body) const {
    if (own == 0) body();
  }

  template <typename Body>
  LOCKSTEP_FORMULA void Split(int64_t parts, int64_t size, Body body) const {
    int each = 1;
    while (each < count && 4 * each < size) each *= 2;
    for (int64_t part = own / each; part < parts; part += count / each)
      body(Threads{own % each, each, nullptr}, part);
  }

  // All threads compute the terms, and the first warp combines them in the same order as the CPU.
  template <typename Join, typename Term, typename... In>
  LOCKSTEP_FORMULA float Fold(int64_t size, float value, Join join, Term term,
                              const In*... in) const {
    for (int64_t first = 0; first < size; first += kTile) {
      const int length = size - first < kTile ? static_cast<int>(size - first) : kTile;
      Map(length, terms, [&](int64_t, auto... values) { return term(values...); }, (in + first)...);
      __syncthreads();
      for (int i = own; own < kLanes && i < length; i += kLanes) value = join(value, terms[i]);
      __syncthreads();
    }
    if (own < kLanes) {
      for (int half = kLanes / 2; half > 0; half /= 2)
        value = join(value, __shfl_down_sync(kWholeWarp, value, half));
      if (own == 0) terms[0] = value;
    }
    __syncthreads();
    value = terms[0];
    __syncthreads();
    return value;
  }

  template <typename Term, typename... In>
  LOCKSTEP_FORMULA float Sum(int64_t size, Term term, const In*... in) const {
    return Fold(size, 0, [](float a, float b) { return a + b; }, term, in...);
  }

  template <typename Term, typename... In>
  LOCKSTEP_FORMULA float Max(int64_t size, Term term, const In*... in) const {
    return Fold(size, -FLT_MAX, [](float a, float b) { return b > a ? b : a; }, term, in...);
  }

  template <int kCount, typename Out, typename Formula, typename... Loaded>
  LOCKSTEP_FORMULA static void MapVector(int64_t i, Out* out, Formula formula, Loaded... in) {
    StoreVector<kCount>(out + i, [&](int j) { return formula(i + j, Load(in.items[j])...); });
  }

  template <int kCount, typename Out, typename Formula, typename... Loaded>
  LOCKSTEP_FORMULA static void MapVectorToTwo(int64_t i, Out* first, Out* second, Formula formula,
                                              Loaded... in) {
    Two results[kCount];
    for (int j = 0; j < kCount; ++j) results[j] = formula(i + j, Load(in.items[j])...);
    StoreVector<kCount>(first + i, [&](int j) { return results[j].first; });
    StoreVector<kCount>(second + i, [&](int j) { return results[j].second; });
  }
};

template <typename Kernel>
__global__ void RowsKernel(const Kernel kernel, int64_t rows) {
  __shared__ Vector<float, 4> terms[kTile / 4];
  const Threads threads = {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x),
                           reinterpret_cast<float*>(terms)};
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) kernel(threads, row);
}

}  // namespace

void CudaKernels::RunRows(const RowKernel& kernel, int64_t rows, int64_t width) const {
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(rows, 1 << 20));
  // The number of threads is a power of two, which Split relies on.
  const unsigned threads =
      std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(width / 4, kLanes, kThreads)));
  std::visit(
      [&]<typename Kernel>(const Kernel& chosen) {
        Launch(RowsKernel<Kernel>, blocks, threads, chosen, rows);
      },
      kernel);
}

}  // namespace lockstep
