#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep {

// Training reads an endless sequence of samples, in which one epoch follows another. Returns the
// index of the sample at `position` in that sequence, for a data set of size `samples`. With a
// seed, each epoch is a new permutation, which is computed without being stored. Without one, each
// epoch is in the data's own order.
int64_t SampleAt(int64_t position, int64_t samples, std::optional<uint64_t> seed);

// Returns SampleAt for each of the `count` positions that begin at `first`.
std::vector<int64_t> SamplesFrom(int64_t first, int64_t count, int64_t samples,
                                 std::optional<uint64_t> seed);

// The endless sequence of the samples of several sources. Any stretch of it has each source's share
// to within a few samples, and each source goes through epochs of its own.
class Mixture {
 public:
  // Each source has a size and a weight above 0.
  Mixture(std::vector<int64_t> sizes, const std::vector<double>& weights);

  // Returns the sample at `position`, numbered through all sources in their order.
  int64_t At(int64_t position, std::optional<uint64_t> seed) const;

 private:
  std::vector<int64_t> sizes_;
  std::vector<int64_t> weights_;
  int64_t total_ = 0;
};

}  // namespace lockstep
