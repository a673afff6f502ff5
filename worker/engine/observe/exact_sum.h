#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

namespace lockstep {

// A sum of non-negative doubles with no rounding, and so with no order: a fixed-point number that
// spans their whole range, in 32-bit digits. Two sums add digit by digit. The digits are kept in
// 64 bits, which leaves room for 2^31 terms without a carry.
class ExactSum {
 public:
  static constexpr size_t kWords = 68;

  // `words` start as zeros, and must outlive the sum.
  explicit ExactSum(std::span<int64_t, kWords> words) : words_(words) {}

  void Add(double term) {
    if (!std::isfinite(term)) {
      ++words_[std::isnan(term) ? kNans : kInfinities];
      return;
    }
    const auto bits = std::bit_cast<uint64_t>(std::fabs(term));
    const uint64_t exponent = bits >> 52;
    const uint64_t fraction = bits & ((uint64_t{1} << 52) - 1);
    const uint64_t position = exponent == 0 ? 0 : exponent - 1;
    const uint64_t mantissa = exponent == 0 ? fraction : fraction | uint64_t{1} << 52;
    const uint64_t high = mantissa >> (32 - position % 32);
    words_[position / 32] += static_cast<uint32_t>(mantissa << position % 32);
    words_[position / 32 + 1] += static_cast<uint32_t>(high);
    words_[position / 32 + 2] += static_cast<int64_t>(high >> 32);
  }

  double Value() const {
    if (words_[kNans] > 0) return std::numeric_limits<double>::quiet_NaN();
    if (words_[kInfinities] > 0) return std::numeric_limits<double>::infinity();
    double value = 0;
    for (int digit = 0; digit < kInfinities; ++digit) {
      value += std::ldexp(static_cast<double>(words_[digit]), 32 * digit - 1074);
    }
    return value;
  }

 private:
  static constexpr int kInfinities = kWords - 2;
  static constexpr int kNans = kWords - 1;

  std::span<int64_t, kWords> words_;
};

}  // namespace lockstep
