// How samples share rows, and how the rows of several sources are mixed.
#include "worker/engine/data/packing.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "gmock/gmock.h"
#include "worker/engine/data/order.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

TEST(PackingTest, TheLongestSampleGoesFirstIntoTheRowWithTheLeastRoom) {
  Packing packing;
  packing.AddWindow(std::vector<int64_t>{1, 5, 7, 4, 2}, 10);
  packing.AddWindow(std::vector<int64_t>{1}, 10);
  ASSERT_EQ(packing.rows(), 3);
  // The rows of 7 + 2 and of 5 + 4 have the same room for the 1, and the older one takes it.
  EXPECT_THAT(packing.SamplesOf(0), ElementsAre(0, 2, 4));
  EXPECT_THAT(packing.SamplesOf(1), ElementsAre(1, 3));
  EXPECT_THAT(packing.SamplesOf(2), ElementsAre(5));
}

TEST(PackingTest, EachSampleIsInOneRowAndNoTwoRowsWouldFitIntoOne) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    const auto draw = [&](int64_t most) { return static_cast<int64_t>(random() % most) + 1; };
    const int64_t capacity = draw(50);
    std::vector<int64_t> lengths(draw(100));
    for (int64_t& length : lengths) length = draw(draw(capacity));
    Packing packing;
    packing.AddWindow(lengths, capacity);

    std::vector<int> uses(lengths.size());
    std::vector<int64_t> filled(packing.rows());
    for (int64_t row = 0; row < packing.rows(); ++row) {
      for (const uint32_t sample : packing.SamplesOf(row)) {
        ++uses.at(sample);
        filled[row] += lengths[sample];
      }
    }
    std::ranges::sort(filled);
    EXPECT_THAT(uses, testing::Each(1)) << seed;
    EXPECT_LE(filled.back(), capacity) << seed;
    EXPECT_TRUE(filled.size() == 1 || filled[0] + filled[1] > capacity) << seed;
  }
}

TEST(MixtureTest, AnyStretchHasEachSourcesShareAndEachSourceHasItsOwnEpochs) {
  constexpr int kStretch = 500;
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937_64 random(seed);
    const int64_t size = 1 + seed % 7;
    std::vector<double> weights(1 + seed % 5);
    for (double& weight : weights) weight = std::uniform_real_distribution(0.01, 1.0)(random);
    const Mixture mixture(std::vector(weights.size(), size), weights);
    const int64_t first = seed % 2 == 0 ? 0 : int64_t{1} << seed;

    std::vector<std::vector<int>> uses(weights.size(), std::vector<int>(size));
    for (int64_t position = first; position < first + kStretch; ++position) {
      const int64_t sample = mixture.At(position, seed);
      ++uses.at(sample / size)[sample % size];
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (size_t source = 0; source < weights.size(); ++source) {
      const std::vector<int>& own = uses[source];
      EXPECT_NEAR(std::accumulate(own.begin(), own.end(), 0), kStretch * weights[source] / total, 3)
          << seed;
      // A stretch that does not start at 0 may start within an epoch.
      EXPECT_LE(std::ranges::max(own) - std::ranges::min(own), first == 0 ? 1 : 2) << seed;
    }
  }
}

TEST(MixtureTest, OneSourceKeepsTheOrderThatItHasAlone) {
  const Mixture mixture({11}, {0.3});
  for (int64_t position = 0; position < 40; ++position)
    EXPECT_EQ(mixture.At(position, 7), SampleAt(position, 11, 7));
}

}  // namespace
}  // namespace lockstep
