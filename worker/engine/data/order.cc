#include "worker/engine/data/order.h"

#include <bit>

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

}  // namespace lockstep
