#pragma once

#include "worker/engine/kernels/formulas.h"

// A sum of non-negative doubles with no rounding, and so with no order: a fixed-point number that
// spans their whole range, in 32-bit digits. Two sums add digit by digit. The digits are kept in
// words of 64 bits, which leaves room for 2^31 terms without a carry.
namespace lockstep {

inline constexpr int kSumWords = 68;
// The last two words count these.
inline constexpr int kInfinitiesWord = kSumWords - 2;
inline constexpr int kNansWord = kSumWords - 1;

// Calls `add(word, amount)` for each word that the term raises.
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

LOCKSTEP_FORMULA double ValueOfWords(const int64_t* words) {
  if (words[kNansWord] > 0) return NAN;
  if (words[kInfinitiesWord] > 0) return INFINITY;
  double value = 0;
  for (int digit = 0; digit < kInfinitiesWord; ++digit)
    value += std::ldexp(static_cast<double>(words[digit]), 32 * digit - 1074);
  return value;
}

}  // namespace lockstep
