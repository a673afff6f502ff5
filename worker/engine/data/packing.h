// Puts whole samples into rows of a fixed length.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

// The samples of each row. It is a function of their lengths alone, and takes at most 8 bytes for
// each sample.
class Packing {
 public:
  static constexpr int64_t kMaxSamples = int64_t{1} << 28;
  // Only samples of the same window share a row. python/lockstep/_dataset counts rows by this too.
  static constexpr int64_t kWindowSamples = 1 << 16;

  // Packs the next window by best-fit decreasing: from the longest sample down, each goes into the
  // row with the least room that fits it. Each of `lengths` is from 1 to `capacity`.
  void AddWindow(std::span<const int64_t> lengths, int64_t capacity);

  int64_t rows() const { return static_cast<int64_t>(starts_.size()) - 1; }
  // The rows are in the order of their first samples, and each has its samples in their own order.
  std::span<const uint32_t> SamplesOf(int64_t row) const {
    return std::span(samples_).subspan(starts_[row], starts_[row + 1] - starts_[row]);
  }

 private:
  std::vector<uint32_t> samples_;
  std::vector<uint32_t> starts_ = {0};
};

}  // namespace lockstep
