// Times the three matrix products of a linear layer on one thread, with our kernel and with MKL's,
// and the most that the FMA units can do. Usage: product ROWS IN OUT [IN OUT...].
//
// Prints a line of JSON for each product, with rates in GFLOP/s. The three are timed in turns, and
// each rate is the median of its turns.
#include <ATen/Parallel.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/randn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "worker/engine/portable/loops/fused_multiply_add.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {
namespace {

// Runs about `operations` floating-point operations, in chains that wait for nothing but the units.
template <int kBytes>
float KeepUnitsBusy(double operations, float factor) {
  constexpr int kChains = 12;
  using Vector = VectorOf<float, kBytes>;
  Vector sums[kChains];  // NOLINT(modernize-avoid-c-arrays)
  for (int i = 0; i < kChains; ++i) sums[i] = Vector{} + static_cast<float>(i);
  const Vector term = Vector{} + factor;
  for (auto left = static_cast<int64_t>(operations / (kChains * kBytes / 2.0)); left > 0; --left) {
#pragma GCC unroll 12
    for (Vector& sum : sums) MultiplyAdd(factor, term, sum);
  }
  Vector total = {};
#pragma GCC unroll 12
  for (const Vector& sum : sums) total += sum;
  return total[0];
}

void RunAtPeak(double operations) {
  static volatile float number = 0;
  number = 0 * (ChosenInstructions() == InstructionSet::kAvx512
                    ? RunWithAvx512([=] { return KeepUnitsBusy<64>(operations, number); })
                    : RunWithAvx2([=] { return KeepUnitsBusy<32>(operations, number); }));
}

void Measure(const std::string& name, const at::Tensor& left, const at::Tensor& right) {
  constexpr int kTurns = 101;
  const auto operations = static_cast<double>(2 * left.numel() * right.size(1));
  const auto multiply = [&](bool is_portable) {
    const PortableScope scope(is_portable);
    at::mm(left, right);
  };
  const std::array<std::function<void()>, 3> sides = {
      [&] { multiply(true); }, [&] { multiply(false); }, [&] { RunAtPeak(operations); }};
  std::array<std::vector<double>, 3> rates;
  for (int turn = 0; turn < kTurns; ++turn) {
    for (size_t side = 0; side < sides.size(); ++side) {
      const auto start = std::chrono::steady_clock::now();
      sides[side]();
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      rates[side].push_back(operations / time.count() / 1e9);
    }
  }
  for (std::vector<double>& of_side : rates) std::ranges::sort(of_side);
  std::printf(R"({"product": "%s", "ours": %.1f, "mkl": %.1f, "peak": %.1f})"
              "\n",
              name.c_str(), rates[0][kTurns / 2], rates[1][kTurns / 2], rates[2][kTurns / 2]);
}

int Main(const std::vector<std::string>& sizes) {
  if (sizes.size() < 3 || sizes.size() % 2 == 0 || ChosenInstructions() == InstructionSet::kPlain) {
    std::fputs("usage: product ROWS IN OUT [IN OUT...], on a processor with FMA units\n", stderr);
    return 2;
  }
  at::set_num_threads(1);
  for (size_t i = 1; i < sizes.size(); i += 2) {
    const at::Tensor input = at::randn({std::stol(sizes[0]), std::stol(sizes[i])});
    const at::Tensor weight = at::randn({std::stol(sizes[i + 1]), input.size(1)});
    const at::Tensor gradient = at::randn({input.size(0), weight.size(0)});
    const std::string layer = sizes[i] + " to " + sizes[i + 1] + ", ";
    Measure(layer + "forward", input, weight.t());
    Measure(layer + "gradient of the input", gradient, weight);
    Measure(layer + "gradient of the weight", gradient.t(), input);
  }
  return 0;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main({argv + 1, argv + argc}); }
