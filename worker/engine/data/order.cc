#include "worker/engine/data/order.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/numeric/int128.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

int64_t SampleAt(int64_t position, int64_t samples, std::optional<uint64_t> seed) {
  constexpr uint64_t kRounds = 12;
  auto index = static_cast<uint64_t>(position % samples);
  if (!seed) return static_cast<int64_t>(index);
  // The top bit of the counter keeps these random numbers apart from those of any training step.
  const RandomKey key = {*seed, uint64_t{1} << 63 | static_cast<uint64_t>(position / samples)};
  const int half = (std::bit_width(static_cast<uint64_t>(samples)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  // A Feistel network permutes the numbers below a power of four. Applying it again until the
  // result is a valid index, known as cycle walking, permutes the samples.
  do {
    for (uint64_t round = 0; round < kRounds; ++round) {
      const uint64_t right = index & mask;
      index = right << half | (((index >> half) + Philox(key, round << 32 | right).w0) & mask);
    }
  } while (index >= static_cast<uint64_t>(samples));
  return static_cast<int64_t>(index);
}

std::vector<int64_t> SamplesFrom(int64_t first, int64_t count, int64_t samples,
                                 std::optional<uint64_t> seed) {
  std::vector<int64_t> picks(count);
  for (int64_t i = 0; i < count; ++i) picks[i] = SampleAt(first + i, samples, seed);
  return picks;
}

Mixture::Mixture(std::vector<int64_t> sizes, const std::vector<double>& weights)
    : sizes_(std::move(sizes)) {
  const double most = std::ranges::max(weights);
  for (const double weight : weights)
    total_ += weights_.emplace_back(std::max<int64_t>(std::llround(weight / most * 0x1p40), 1));
}

// Each source in turn takes evenly spaced positions of those that the earlier sources have left.
int64_t Mixture::At(int64_t position, std::optional<uint64_t> seed) const {
  constexpr uint64_t kOddConstant = 0x9E3779B97F4A7C15;
  int64_t rest = total_;
  int64_t first = 0;
  for (size_t source = 0;; ++source) {
    const auto taken_before = [&](int64_t end) {
      return static_cast<int64_t>((absl::int128(end) * weights_[source] + rest / 2) / rest);
    };
    const int64_t taken = taken_before(position);
    if (taken_before(position + 1) > taken) {
      if (seed) *seed += source * kOddConstant;
      return first + SampleAt(taken, sizes_[source], seed);
    }
    position -= taken;
    rest -= weights_[source];
    first += sizes_[source];
  }
}

}  // namespace lockstep
