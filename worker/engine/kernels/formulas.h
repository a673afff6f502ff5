// The arithmetic of our kernels, written once for the CPU and the GPU. It uses only operations that
// IEEE 754 rounds exactly, so no maths library and no instruction set can change its bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define LOCKSTEP_FORMULA __device__ __forceinline__
#else
#define LOCKSTEP_FORMULA [[gnu::always_inline]] inline
#endif

namespace lockstep {

// A norm adds its squares in blocks of this many elements. Every shard begins at a multiple of it,
// so the blocks are the same on every mesh.
inline constexpr int64_t kBlock = 256;
// Within a block, element i is added to partial sum i mod kLanes. The upper half of the partial
// sums is then added to the lower half, until one sum is left.
inline constexpr int kLanes = 32;

template <typename To, typename From>
LOCKSTEP_FORMULA To BitsAs(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// Identifies one random tensor. An element's value is a function of this key and of the element's
// index in the whole tensor.
struct RandomKey {
  uint64_t seed = 0;
  uint64_t counter = 0;
};

struct Distribution {
  enum Kind : uint8_t {
    kUniform,    // On [a, b).
    kNormal,     // With mean a and standard deviation b.
    kBernoulli,  // b with probability a, else 0.
    kIntegers,   // In [a, b), of which there are at most 2^32.
  };

  Kind kind = kUniform;
  double a = 0;
  double b = 1;
};

// The random bits of one group g of four elements, those from 4g to 4g + 3.
struct RandomWords {
  uint32_t w0, w1, w2, w3;
};

// Philox4x32-10 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
LOCKSTEP_FORMULA RandomWords Philox(RandomKey key, uint64_t group) {
  RandomWords x = {static_cast<uint32_t>(group), static_cast<uint32_t>(group >> 32),
                   static_cast<uint32_t>(key.counter), static_cast<uint32_t>(key.counter >> 32)};
  auto low = static_cast<uint32_t>(key.seed);
  auto high = static_cast<uint32_t>(key.seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x.w0;
    const uint64_t second = uint64_t{0xCD9E8D57} * x.w2;
    x = {static_cast<uint32_t>(second >> 32) ^ x.w1 ^ low, static_cast<uint32_t>(second),
         static_cast<uint32_t>(first >> 32) ^ x.w3 ^ high, static_cast<uint32_t>(first)};
    low += 0x9E3779B9;
    high += 0xBB67AE85;
  }
  return x;
}

// Returns a uniform number in [0, 1). It is exact in fp32, so that fp32 and fp64 runs draw the same
// numbers.
LOCKSTEP_FORMULA double UnitUniform(uint32_t word) {
  return static_cast<int32_t>(word >> 8) * 0x1p-24;
}

// Returns ln x to about 1e-11, for a positive x that is not subnormal. It sums the series of 2
// atanh((m - 1) / (m + 1)) for the mantissa m.
LOCKSTEP_FORMULA double Logarithm(double x) {
  constexpr uint64_t kRootOfHalf = 0x3FE6A09E667F3BCD;
  const auto bits = BitsAs<uint64_t>(x);
  const int64_t exponent = static_cast<int64_t>(bits - kRootOfHalf) >> 52;
  const auto mantissa = BitsAs<double>(bits - (static_cast<uint64_t>(exponent) << 52));
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int power = 13; power > 0; power -= 2) series = series * (s * s) + 1.0 / power;
  return 2 * s * series + static_cast<int32_t>(exponent) * 0.6931471805599453;
}

// Returns cos 2πt to about 1e-11, where t = word / 2^32.
LOCKSTEP_FORMULA double CosineOfTurn(uint32_t word) {
  const double angle = (0.25 - std::fabs(static_cast<int32_t>(word) * 0x1p-32)) * 6.283185307179586;
  double series = 1;
  for (int power = 14; power > 0; power -= 2) {
    series = 1 - series * (angle * angle) * (1.0 / (power * (power + 1)));
  }
  return angle * series;
}

// Returns an element's random value. Elements come in pairs, which share the words `even` and
// `odd`; `is_odd` selects one of the two. Normal values use the Box-Muller transform.
template <Distribution::Kind kKind>
LOCKSTEP_FORMULA double Draw(const Distribution& of, uint32_t even, uint32_t odd, bool is_odd) {
  const uint32_t own = is_odd ? odd : even;
  if constexpr (kKind == Distribution::kUniform) {
    return of.a + (of.b - of.a) * UnitUniform(own);
  } else if constexpr (kKind == Distribution::kBernoulli) {
    return UnitUniform(own) < of.a ? of.b : 0;
  } else if constexpr (kKind == Distribution::kIntegers) {
    return of.a + static_cast<double>((own * static_cast<uint64_t>(of.b - of.a)) >> 32);
  } else {
    const double unit = (static_cast<int32_t>(even >> 1) + 0.5) * 0x1p-31;
    const double radius = std::sqrt(-2 * Logarithm(unit));
    return of.a + of.b * (radius * CosineOfTurn(is_odd ? odd - 0x40000000 : odd));
  }
}

inline constexpr uint64_t kSaltStep = 0x9E3779B97F4A7C15;

LOCKSTEP_FORMULA uint64_t SaltOf(uint64_t index) { return (index + 1) * kSaltStep; }

// The mixing of SplitMix64.
LOCKSTEP_FORMULA uint64_t MixBits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Returns the term that an element adds to a fingerprint. For a given index, different bits give
// different terms, so a change to a single element always shows.
LOCKSTEP_FORMULA uint64_t HashElement(uint64_t index, uint64_t bits) {
  return MixBits(bits ^ SaltOf(index));
}

// A sketch is a random projection of a tensor onto this many sums, from which the distance between
// two tensors can be estimated. The tensor is divided into blocks of as many elements, and each
// block adds one element to each sum. Element i of a block goes to sum (i + word 2) mod
// kSketchSize, and is negated if bit i of words 0 and 1 is set.
inline constexpr int kSketchSize = 128;

// Returns word 0, 1 or 2 of a block's pseudo-random bits.
LOCKSTEP_FORMULA uint64_t SketchWord(uint64_t block, int word) {
  return HashElement(3 * block + word, 0);
}

}  // namespace lockstep
