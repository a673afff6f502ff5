#pragma once

#include "worker/engine/kernels/formulas.h"

// An exact sum of non-negative doubles. As it never rounds, the order of its terms does not matter.
// It is a fixed-point number that covers the whole range of a double, in 32-bit digits, and two
// sums are added digit by digit. Each digit is kept in a 64-bit word, which leaves room for 2^31
// terms without a carry.
namespace lockstep {

inline constexpr int kSumWords = 68;
// The last two words count the terms that were infinite and those that were NaN.
inline constexpr int kInfinitiesWord = kSumWords - 2;
inline constexpr int kNansWord = kSumWords - 1;

// Splits `term` into digits, and calls `add(word, amount)` for each word that it contributes to.
template <typename Add>
LOCKSTEP_FORMULA void SplitIntoWords(double term, Add add) {
  const auto bits = BitsAs<uint64_t>(term);
  const uint64_t exponent = bits >> 52 & 0x7FF;
  const uint64_t fraction = bits & ((uint64_t{1} << 52) - 1);
  if (exponent == 0x7FF) return add(fraction == 0 ? kInfinitiesWord : kNansWord, 1);
  const uint64_t position = exponent == 0 ? 0 : exponent - 1;
  const uint64_t mantissa = exponent == 0 ? fraction : fraction | uint64_t{1} << 52;
  const uint64_t high = mantissa >> (32 - position % 32);
  const auto word = static_cast<int>(position / 32);
  add(word, static_cast<uint32_t>(mantissa << position % 32));
  add(word + 1, static_cast<uint32_t>(high));
  add(word + 2, static_cast<uint32_t>(high >> 32));
}

// Converts an exact sum to a double.
LOCKSTEP_FORMULA double ValueOfWords(const int64_t* words) {
  if (words[kNansWord] > 0) return NAN;
  if (words[kInfinitiesWord] > 0) return INFINITY;
  double value = 0;
  for (int digit = 0; digit < kInfinitiesWord; ++digit)
    value += std::ldexp(static_cast<double>(words[digit]), 32 * digit - 1074);
  return value;
}

}  // namespace lockstep
