// The exact sum and the order of samples.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "worker/engine/data/order.h"
#include "worker/engine/kernels/exact_sum.h"

namespace lockstep {
namespace {

double Sum(const std::vector<double>& terms) {
  std::array<int64_t, kSumWords> words = {};
  for (const double term : terms)
    SplitIntoWords(term, [&](int word, uint32_t amount) { words.at(word) += amount; });
  return ValueOfWords(words.data());
}

TEST(ExactSumTest, KeepsEveryDouble) {
  for (const double term : {0.0, 4.9e-324, 1e-310, 0.1, 1.0, 3e200, 1.7e308})
    EXPECT_EQ(Sum({term}), term);
  EXPECT_TRUE(std::isinf(Sum({1, INFINITY})));
  EXPECT_TRUE(std::isnan(Sum({1, INFINITY, NAN})));
}

TEST(ExactSumTest, KeepsTermsThatRoundingWouldLose) {
  std::vector<double> terms(1024, 0x1p-60);
  terms.insert(terms.begin(), 1);
  EXPECT_EQ(Sum(terms), 1 + 0x1p-50);
}

TEST(ExactSumTest, HasNoOrder) {
  std::mt19937 random(3);
  std::vector<double> terms(5000);
  for (double& term : terms) term = std::lognormal_distribution<>(0, 8)(random);
  const double first = Sum(terms);
  EXPECT_DOUBLE_EQ(first, static_cast<double>(std::accumulate(terms.begin(), terms.end(), 0.0L)));
  std::ranges::shuffle(terms, random);
  EXPECT_EQ(Sum(terms), first);
}

std::vector<int64_t> Epoch(int64_t epoch, int64_t samples, std::optional<uint64_t> seed) {
  std::vector<int64_t> order(samples);
  for (int64_t i = 0; i < samples; ++i) order[i] = SampleAt(epoch * samples + i, samples, seed);
  return order;
}

TEST(OrderTest, EachEpochIsAPermutationOfItsOwn) {
  for (const int64_t samples : {1, 2, 3, 4, 16, 17, 1000}) {
    EXPECT_TRUE(std::ranges::is_permutation(Epoch(5, samples, 7), Epoch(0, samples, std::nullopt)));
  }
  EXPECT_TRUE(std::ranges::is_sorted(Epoch(3, 100, std::nullopt)));
  EXPECT_NE(Epoch(0, 100, 7), Epoch(1, 100, 7));
  EXPECT_NE(Epoch(0, 100, 7), Epoch(0, 100, 8));
}

TEST(OrderTest, AllOrdersAreAboutAsLikely) {
  std::map<std::vector<int64_t>, int> counts;
  for (int epoch = 0; epoch < 24'000; ++epoch) ++counts[Epoch(epoch, 4, 7)];
  ASSERT_EQ(counts.size(), 24);
  for (const auto& [order, count] : counts) EXPECT_NEAR(count, 1000, 150);
}

}  // namespace
}  // namespace lockstep
