// Elementary functions in fp64, made only of operations that IEEE 754 rounds exactly. So they give
// the same bits on every processor, which the C library's do not: it picks its code by the
// instruction set. Each is within a few units in the last place, unless its comment says otherwise.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace lockstep {
namespace elementary {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
// ln 2 in two parts. The first has 32 bits, so its product with an exponent is exact.
inline constexpr double kLn2High = 0x1.62e42feep-1;
inline constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
// Adding this rounds a small number to an integer, and leaves that integer in the lowest bits.
inline constexpr double kRounder = 0x1.8p52;

inline constexpr auto kInverseFactorials = [] {
  std::array<double, 19> inverses = {};
  double factorial = 1;
  for (int n = 0; n < std::ssize(inverses); factorial *= ++n) inverses[n] = 1 / factorial;
  return inverses;
}();

inline double Rounded(double x) { return x + kRounder - kRounder; }

// `exponent` is an integer from -1022 to 1023.
inline double PowerOfTwo(double exponent) {
  return std::bit_cast<double>((std::bit_cast<uint64_t>(exponent + kRounder) + 1023) << 52);
}

// Stands for 2^exponent × (1 + excess).
struct Scaled {
  double exponent;
  double excess;
};

inline Scaled ScaledExp(double x) {
  const double exponent = Rounded(x * std::numbers::log2e);
  const double rest = x - exponent * kLn2High - exponent * kLn2Low;
  double series = 0;
#pragma GCC unroll 12
  for (int power = 13; power > 1; --power) series = series * rest + kInverseFactorials[power];
  return {exponent, series * (rest * rest) + rest};
}

// Stands for the angle quarters × π/2 + rest, where |rest| ≤ π/4.
struct Angle {
  int quarters;
  double rest;
};

// Multiplies a finite x ≥ 0 by 2/π in fixed point, using only the digits of 2/π that affect the
// product modulo 4. This is the method of Payne and Hanek.
inline Angle ReducedAngle(double x) {
  if (x <= std::numbers::pi / 4) return {0, x};
  // The first word is the integer part.
  static constexpr std::array<uint64_t, 20> kTwoOverPi = {
      0x0000000000000000, 0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041,
      0xFE5163ABDEBBC561, 0xB7246E3A424DD2E0, 0x06492EEA09D1921C, 0xFE1DEB1CB129A73E,
      0xE88235F52EBB4484, 0xE99C7026B45F7E41, 0x3991D639835339F4, 0x9C845F8BBDF9283B,
      0x1FF897FFDE05980F, 0xEF2F118B5A0A6D1F, 0x6D367ECF27CB09B7, 0x4F463F669E5FEA2D,
      0x7527BAC7EBE5F17B, 0x3D0739F78A5292EA, 0x6BFB5FB11F8D5D08, 0x56033046FC7B6BAB};
  using Wide = __uint128_t;
  const auto bits = std::bit_cast<uint64_t>(x);
  const Wide mantissa = (bits & 0xFFFFFFFFFFFFF) | uint64_t{1} << 52;
  const uint64_t first_digit = (bits >> 52) - 1075 + 62;
  const auto digits = [&](uint64_t word) {
    const uint64_t at = first_digit / 64 + word;
    return (Wide{kTwoOverPi[at]} << 64 | kTwoOverPi[at + 1]) << first_digit % 64 >> 64;
  };
  // It has 2 bits before the binary point and 126 after it.
  const Wide quarters =
      (mantissa * digits(0) << 64) + mantissa * digits(1) + (mantissa * digits(2) >> 64);
  return {
      static_cast<int>((quarters + (Wide{1} << 125)) >> 126),
      static_cast<double>(static_cast<__int128_t>(quarters << 2)) * (0x1p-129 * std::numbers::pi)};
}

inline double SineOf(Angle angle) {
  const double square = angle.rest * angle.rest;
  const bool is_cosine = angle.quarters % 2 == 1;
  double series = 0;
  for (int power = is_cosine ? 18 : 17; power > 1; power -= 2)
    series = kInverseFactorials[power] - series * square;
  const double first = is_cosine ? 1 : angle.rest;
  const double value = first - first * square * series;
  return angle.quarters % 4 >= 2 ? -value : value;
}

// Below this, Erf sums a series of positive terms. From here on, Erfc uses a continued fraction.
inline constexpr double kErfBorder = 2;

}  // namespace elementary

inline double Exp(double x) {
  const auto [exponent, excess] = elementary::ScaledExp(x < -750 ? -750 : x > 750 ? 750 : x);
  // Scaling in two steps reaches the subnormal numbers and infinity.
  const double half = elementary::Rounded(exponent / 2);
  return (1 + excess) * elementary::PowerOfTwo(half) * elementary::PowerOfTwo(exponent - half);
}

// Returns e^x - 1.
inline double Expm1(double x) {
  const auto [exponent, excess] = elementary::ScaledExp(x < -40 ? -40 : x > 710 ? 710 : x);
  const double half = elementary::PowerOfTwo(exponent - 1);
  return exponent == 0 ? excess : 2 * (half * excess + (half - 0.5));
}

inline double Log(double x) {
  if (!(x > 0)) return x == 0 ? -elementary::kInfinity : elementary::kNotANumber;
  if (x == elementary::kInfinity) return x;
  const int shift = x < std::numeric_limits<double>::min() ? 54 : 0;
  const auto bits = std::bit_cast<int64_t>(x * elementary::PowerOfTwo(shift));
  const int64_t doublings = (bits - std::bit_cast<int64_t>(std::numbers::sqrt2 / 2)) >> 52;
  // ln(1 + f) = 2 atanh s, and 2 s = f - s f.
  const double f = std::bit_cast<double>(bits - doublings * (int64_t{1} << 52)) - 1;
  const double s = f / (f + 2);
  double series = 0;
#pragma GCC unroll 11
  for (int power = 23; power > 1; power -= 2) series = (series + 2.0 / power) * (s * s);
  const auto exponent = static_cast<double>(doublings - shift);
  return exponent * elementary::kLn2High +
         (f - (s * (f - series) - exponent * elementary::kLn2Low));
}

// Returns ln(1 + x).
inline double Log1p(double x) {
  const double sum = 1 + x;
  // The quotient undoes the rounding of the sum.
  return sum == 1 || sum == elementary::kInfinity ? x : Log(sum) * (x / (sum - 1));
}

// The error grows with |y ln x|, to 2e-13 where the result nears the end of fp64's range.
inline double Pow(double x, double y) {
  if (y == 0 || x == 1 || (x == -1 && std::isinf(y))) return 1;
  if (y == 1 || y == 2 || y == 3) return y == 1 ? x : y == 2 ? x * x : x * x * x;
  const bool is_integer = std::floor(y) == y;
  if (x < 0 && !is_integer && !std::isinf(x)) return elementary::kNotANumber;
  const double size = Exp(y * Log(std::fabs(x)));
  return is_integer && std::floor(y / 2) != y / 2 ? std::copysign(size, x) : size;
}

inline double Sin(double x) {
  if (!std::isfinite(x)) return elementary::kNotANumber;
  return std::copysign(1.0, x) * elementary::SineOf(elementary::ReducedAngle(std::fabs(x)));
}

inline double Cos(double x) {
  if (!std::isfinite(x)) return elementary::kNotANumber;
  const auto [quarters, rest] = elementary::ReducedAngle(std::fabs(x));
  return elementary::SineOf({quarters + 1, rest});
}

inline double Tanh(double x) {
  const double fall = Expm1(-2 * std::fabs(x));
  return std::copysign(fall / (2 + fall), x);
}

inline double Erfc(double x);

inline double Erf(double x) {
  if (std::fabs(x) >= elementary::kErfBorder) return std::copysign(1 - Erfc(std::fabs(x)), x);
  double series = 1;
#pragma GCC unroll 32
  for (int odd = 65; odd > 1; odd -= 2) series = 1 + series * (x * x * (2.0 / odd));
  return 2 * std::numbers::inv_sqrtpi * x * series * Exp(-x * x);
}

// Returns 1 - erf x, with a relative error of up to 3e-13.
inline double Erfc(double x) {
  if (!(x >= elementary::kErfBorder)) return 1 - Erf(x);
  if (x > 28) return 0;
  double numerator = x;
  double denominator = 1;
  for (int n = 60; n > 0; --n) {
    const double next = x * numerator + 0.5 * n * denominator;
    denominator = numerator;
    numerator = next;
  }
  return std::numbers::inv_sqrtpi * (denominator / numerator) * Exp(-x * x);
}

}  // namespace lockstep
