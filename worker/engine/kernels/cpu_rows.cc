// Runs the kernels of rows.h on the CPU, with vector instructions as the lanes.
#include <limits>

#include "worker/engine/kernels/lanes.h"
#include "worker/engine/kernels/rows.h"
#include "worker/engine/kernels/vectorised.h"

namespace lockstep {
namespace {

struct CpuLanes {
  template <typename Out, typename Formula, typename... In>
  void Map(int64_t size, Out* out, Formula formula, const In*... in) const {
    ForLanes(size, [&](int64_t i) { Store(formula(i, Load(in[i])...), out[i]); });
  }

  template <typename Out, typename Formula, typename... In>
  void MapTwo(int64_t size, Out* first, Out* second, Formula formula, const In*... in) const {
    ForLanes(size, [&](int64_t i) {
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

  template <typename Term, typename... In>
  float Sum(int64_t size, Term term, const In*... in) const {
    return SumByLanes<float>(size, [&](int64_t i) { return term(Load(in[i])...); });
  }

  template <typename Term, typename... In>
  float Max(int64_t size, Term term, const In*... in) const {
    return ReduceByLanes(
        size, std::numeric_limits<float>::lowest(), [&](int64_t i) { return term(Load(in[i])...); },
        [](float a, float b) { return b > a ? b : a; });
  }
};

}  // namespace

void RunRowsOnCpu(const RowKernel& kernel, int64_t begin, int64_t end) {
  const auto run = [=](const auto& chosen) {
    Vectorised([=] {
      for (int64_t row = begin; row < end; ++row) chosen(CpuLanes(), row);
    });
  };
  std::visit(run, kernel);
}

}  // namespace lockstep
