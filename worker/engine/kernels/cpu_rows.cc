// Runs the kernels of rows.h on the CPU, with vector instructions as the lanes.
#include <array>
#include <limits>

#include "worker/engine/kernels/rows.h"
#include "worker/engine/kernels/vectorised.h"

namespace lockstep {
namespace {

struct CpuLanes {
  // The iterations are independent, as no kernel writes what another element of the row reads.
  template <typename Body>
  void Each(int64_t size, Body body) const {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) body(i);
  }

  template <typename Out, typename Formula, typename... In>
  void Map(int64_t size, Out* out, Formula formula, const In*... in) const {
    Each(size, [&](int64_t i) { Store(formula(i, Load(in[i])...), out[i]); });
  }

  template <typename Out, typename Formula, typename... In>
  void MapTwo(int64_t size, Out* first, Out* second, Formula formula, const In*... in) const {
    Each(size, [&](int64_t i) {
      const Two results = formula(i, Load(in[i])...);
      Store(results.first, first[i]);
      Store(results.second, second[i]);
    });
  }

  template <typename Body>
  void Once(Body body) const {
    body();
  }

  template <typename Body>
  void Split(int64_t count, int64_t /*size*/, Body body) const {
    for (int64_t part = 0; part < count; ++part) body(*this, part);
  }

  template <typename Term, typename Join>
  float Reduce(int64_t size, float start, Term term, Join join) const {
    std::array<float, kLanes> lanes;
    lanes.fill(start);
    int64_t first = 0;
    for (; first + kLanes <= size; first += kLanes)
      Each(kLanes, [&](int64_t lane) { lanes[lane] = join(lanes[lane], term(first + lane)); });
    Each(size - first, [&](int64_t lane) { lanes[lane] = join(lanes[lane], term(first + lane)); });
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] = join(lanes[lane], lanes[lane + half]);
    }
    return lanes[0];
  }

  template <typename Term, typename... In>
  float Sum(int64_t size, Term term, const In*... in) const {
    return Reduce(
        size, 0, [&](int64_t i) { return term(Load(in[i])...); },
        [](float a, float b) { return a + b; });
  }

  template <typename Term, typename... In>
  float Max(int64_t size, Term term, const In*... in) const {
    return Reduce(
        size, std::numeric_limits<float>::lowest(), [&](int64_t i) { return term(Load(in[i])...); },
        [](float a, float b) { return b > a ? b : a; });
  }
};

// The kernel is passed by value, so that the compiler knows that no store changes its fields.
template <typename Kernel>
VECTORISED void Run(const Kernel kernel, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) kernel(CpuLanes(), row);
}

}  // namespace

void RunRowsOnCpu(const RowKernel& kernel, int64_t begin, int64_t end) {
  std::visit([=](const auto& chosen) { Run(chosen, begin, end); }, kernel);
}

}  // namespace lockstep
