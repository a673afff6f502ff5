#include "worker/engine/kernels/kernels.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numbers>
#include <numeric>
#include <random>

#include "gtest/gtest.h"
#include "worker/engine/kernels/exact_sum.h"

namespace lockstep {
namespace {

constexpr RandomKey kKey = {0x123456789ABCDEF, 0xFEDCBA987};
constexpr Distribution kNormal = {Distribution::kNormal, 1.5, 0.8};
constexpr std::array kDistributions = {kNormal, Distribution{Distribution::kUniform, -1, 3},
                                       Distribution{Distribution::kBernoulli, 0.9, 2},
                                       Distribution{Distribution::kIntegers, 5, 100}};

at::Tensor Drawn(int64_t first, int64_t size, Distribution of,
                 const at::TensorOptions& options = at::kFloat) {
  at::Tensor values = at::empty({size}, options);
  FillRandom(values, first, kKey, of);
  return values;
}

int64_t FingerprintOf(const at::Tensor& values, int64_t first = 0) {
  const at::Tensor sum = at::zeros({}, values.options().dtype(at::kLong));
  AddFingerprint(values, first, sum);
  return sum.item<int64_t>();
}

TEST(RandomTest, PhiloxIsLibTorchs) {
  const uint64_t group = 0x100000005;
  at::philox_engine engine(kKey.seed, kKey.counter, group);
  const RandomWords words = Philox(kKey, group);
  for (const uint32_t word : {words.w0, words.w1, words.w2, words.w3}) EXPECT_EQ(word, engine());
}

TEST(RandomTest, TheSeriesMatchTheMathsLibrary) {
  for (uint64_t word = 0; word < uint64_t{1} << 32; word += 999'983) {
    const double unit = (static_cast<double>(word) + 0.5) * 0x1p-32;
    ASSERT_NEAR(Logarithm(unit), std::log(unit), 1e-11);
    ASSERT_NEAR(CosineOfTurn(word),
                std::cos(2 * std::numbers::pi * 0x1p-32 * static_cast<double>(word)), 1e-11);
  }
}

TEST(RandomTest, AnElementDependsOnItsGlobalIndexAlone) {
  for (const Distribution of : kDistributions) {
    const at::Tensor pieces =
        at::cat({Drawn(0, 1, of), Drawn(1, 0, of), Drawn(1, 302, of), Drawn(303, 697, of)});
    EXPECT_TRUE(pieces.equal(Drawn(0, 1000, of)));
    EXPECT_TRUE(pieces.equal(Drawn(0, 1000, of, at::kDouble).to(at::kFloat)));
  }
}

TEST(RandomTest, NormalsHaveTheirMomentsAndNeighboursAreUnrelated) {
  const at::Tensor z = (Drawn(0, 1 << 20, kNormal, at::kDouble) - 1.5) / 0.8;
  EXPECT_NEAR(z.mean().item<double>(), 0, 0.005);
  EXPECT_NEAR(z.pow(2).mean().item<double>(), 1, 0.01);
  EXPECT_NEAR(z.pow(4).mean().item<double>(), 3, 0.05);
  EXPECT_NEAR((z * z.roll(1)).mean().item<double>(), 0, 0.005);
}

TEST(RandomTest, AUniformDrawStaysBelowItsBoundInHalfPrecision) {
  EXPECT_EQ(Drawn(0, 100'000, {Distribution::kUniform, 0, 1}, at::kHalf).max().item<double>(),
            1 - 0x1p-11);
}

TEST(RandomTest, ASliceHasTheValuesOfItsPlacesInTheWhole) {
  const at::Tensor slice = at::empty({2, 3, 2});
  FillRandom(slice.view(-1), 11, kKey, kNormal, std::array{Stripe{7, 4, 2}, Stripe{35, 7, 21}});
  EXPECT_TRUE(slice.equal(Drawn(11, 70, kNormal).view({2, 5, 7}).slice(1, 1, 4).slice(2, 4, 6)));
}

double ExactSum(const std::vector<double>& terms) {
  std::array<int64_t, kSumWords> words = {};
  for (const double term : terms)
    SplitIntoWords(term, [&](int word, uint32_t amount) { words.at(word) += amount; });
  return ValueOfWords(words.data());
}

TEST(ExactSumTest, KeepsEveryDouble) {
  for (const double term : {0.0, 4.9e-324, 1e-310, 0.1, 1.0, 3e200, 1.7e308})
    EXPECT_EQ(ExactSum({term}), term);
  EXPECT_TRUE(std::isinf(ExactSum({1, INFINITY})));
  EXPECT_TRUE(std::isnan(ExactSum({1, INFINITY, NAN})));
}

TEST(ExactSumTest, KeepsTermsThatRoundingWouldLose) {
  std::vector<double> terms(1024, 0x1p-60);
  terms.insert(terms.begin(), 1);
  EXPECT_EQ(ExactSum(terms), 1 + 0x1p-50);
}

TEST(ExactSumTest, HasNoOrder) {
  std::mt19937 random(3);
  std::vector<double> terms(5000);
  for (double& term : terms) term = std::lognormal_distribution<>(0, 8)(random);
  const double first = ExactSum(terms);
  EXPECT_DOUBLE_EQ(first, static_cast<double>(std::accumulate(terms.begin(), terms.end(), 0.0L)));
  std::ranges::shuffle(terms, random);
  EXPECT_EQ(ExactSum(terms), first);
}

TEST(NormTest, TakesInEachBlockAndTheShortLastOne) {
  const Portion portion = {Drawn(0, 2 * kBlock + 7, kNormal)};
  const at::Tensor words = at::zeros({1, kSumWords}, at::kLong);
  AddMeasures({&portion, 1}, {}, words);
  EXPECT_TRUE(Roots(words).allclose(portion.values.to(at::kDouble).norm(), 1e-14, 0));
}

TEST(FingerprintTest, AddsUpOverPiecesAndSeesEveryBitAndPlace) {
  const at::Tensor values = Drawn(0, 1000, kNormal);
  const auto whole = static_cast<uint64_t>(FingerprintOf(values));
  EXPECT_EQ(whole, static_cast<uint64_t>(FingerprintOf(values.slice(0, 0, 333))) +
                       FingerprintOf(values.slice(0, 333), 333));
  EXPECT_NE(whole, FingerprintOf(values.flip(0)));
  EXPECT_NE(FingerprintOf(at::zeros({1})), FingerprintOf(-at::zeros({1})));
  for (int bit = 0; bit < 32; ++bit) {
    const at::Tensor changed = values.clone();
    static_cast<uint32_t*>(changed.data_ptr())[999] ^= 1U << bit;
    EXPECT_NE(whole, FingerprintOf(changed));
  }
}

}  // namespace
}  // namespace lockstep
