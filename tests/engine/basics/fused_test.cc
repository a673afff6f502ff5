// Compares the fused kernels and the matrix product with stock operators in fp64.
#include "worker/engine/kernels/fused.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <functional>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "gtest/gtest.h"
#include "tests/engine/basics/fused_cases.h"
#include "worker/engine/kernels/product.h"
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

TEST(ProductTest, MatchesFp64InEveryLayoutAndAPartHasTheBitsOfTheWhole) {
  if (!CanMultiply()) GTEST_SKIP() << "the processor lacks AVX-512";
  for (int seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const auto size = [&] {
      return static_cast<int64_t>(1 + random() % (random() % 2 == 0 ? 70 : 600));
    };
    const auto laid_out = [&](int64_t rows, int64_t columns) {
      return random() % 2 == 0 ? Normal({rows, columns + 3}).slice(1, 3)
                               : Normal({columns, rows + 1}).slice(1, 1).t();
    };
    const auto multiply = [&](const at::Tensor& left, const at::Tensor& right,
                              const at::Tensor& result) {
      const auto view = [](const at::Tensor& x) {
        return MatrixView{x.const_data_ptr<float>(), x.stride(0), x.stride(1)};
      };
      Multiply({left.size(0), right.size(1), left.size(1), view(left), view(right),
                result.data_ptr<float>(), result.stride(0), 0.5, seed % 2 == 0});
    };
    const std::array sizes = {size(), size(), size()};
    const at::Tensor left = laid_out(sizes[0], sizes[1]);
    const at::Tensor right = laid_out(sizes[1], sizes[2]);
    const at::Tensor before = Normal({sizes[0], sizes[2] + 1});
    const at::Tensor after = before.clone();
    multiply(left, right, after.slice(1, 0, -1));
    const at::Tensor wanted =
        before.slice(1, 0, -1)
            .to(at::kDouble)
            .addmm(left.to(at::kDouble), right.to(at::kDouble), seed % 2 == 0 ? 1 : 0, 0.5);
    ASSERT_TRUE(after.slice(1, 0, -1).to(at::kDouble).allclose(wanted, 0, 1e-4)) << seed;
    ASSERT_TRUE(after.select(1, -1).equal(before.select(1, -1))) << "it wrote past a row's end";

    const int64_t row = sizes[0] / 3;
    const at::Tensor part = before.slice(0, row).slice(1, sizes[2] / 2, -1).clone();
    multiply(left.slice(0, row).contiguous(), right.slice(1, sizes[2] / 2), part);
    ASSERT_TRUE(part.equal(after.slice(0, row).slice(1, sizes[2] / 2, -1))) << seed;
  }
}

TEST(ProductTest, LibTorchsProductsAreRightOnAnyNumberOfThreads) {
  const absl::Cleanup restore = [before = at::get_num_threads()] { at::set_num_threads(before); };
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    for (const auto& [rows, columns] : {std::pair{500, 40}, {40, 500}, {3, 90}}) {
      const at::Tensor left = Normal({300, rows}).t();
      const at::Tensor right = Normal({300, columns});
      const at::Tensor bias = Normal({columns});
      for (const double beta : {0.0, 1.0, 0.3}) {
        const at::Tensor wanted =
            bias.to(at::kDouble).addmm(left.to(at::kDouble), right.to(at::kDouble), beta, -2);
        EXPECT_TRUE(bias.addmm(left, right, beta, -2).to(at::kDouble).allclose(wanted, 0, 3e-4));
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
