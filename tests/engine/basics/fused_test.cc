// Compares the fused kernels with stock operators in fp64.
#include "worker/engine/kernels/fused.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <functional>

#include "gtest/gtest.h"
#include "tests/engine/basics/fused_cases.h"
#include "worker/engine/kernels/rows.h"

namespace lockstep {
namespace {

TEST(FusedTest, ResultsAndGradientsAreThoseOfStockOperators) {
  for (const int64_t width : {1, 7, 32, 101, 1000}) {
    for (const OperatorCase& of : FusedCases(width)) {
      for (const auto& [dtype, tolerance] : {std::pair{at::kFloat, 3e-6}, {at::kBFloat16, 4e-3}}) {
        if (dtype == at::kBFloat16 && !of.takes_bf16) continue;
        const Tensors fast = Outcome(of, dtype, dtype);
        const Tensors plain = Outcome(of, dtype, at::kDouble);
        for (size_t i = 0; i < fast.size(); ++i) {
          EXPECT_LE(fast[i].sub(plain[i]).abs().max().item<double>(),
                    tolerance * (1 + plain[i].abs().max().item<double>()))
              << of.name << " " << width << " " << dtype << " " << i;
        }
      }
    }
  }
}

TEST(FusedTest, TheExponentialIsWithinTwoUnitsAndKeepsWhatIsNotFinite) {
  for (int step = 0; step < 870'000; ++step) {
    const float x = -1e-4F * static_cast<float>(step);
    ASSERT_NEAR(Exponential(x) / std::exp(double{x}), 1, 0x1p-22) << x;
  }
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  at::Tensor logits = Normal({3, 40});
  logits[0][5] = -kInfinity;
  logits[1][5] = kInfinity;
  logits[2][5] = std::nan("");
  const at::Tensor totals = LogSumExpAndPick(logits, at::full({3}, 0, at::kLong), false).first;
  EXPECT_FLOAT_EQ(totals[0].item<float>(), logits[0].logsumexp(0).item<float>());
  EXPECT_FALSE(totals.slice(0, 1).isfinite().any().item<bool>());
  EXPECT_THROW(LogSumExpAndPick(logits, at::full({3}, 40, at::kLong), false), c10::Error);
}

}  // namespace
}  // namespace lockstep
