#include "worker/engine/kernels/cpu_loops.h"

#include <algorithm>
#include <array>
#include <bit>

#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/lanes.h"
#include "worker/engine/kernels/vectorised.h"

namespace lockstep {
namespace {

constexpr int64_t kGroups = 64;
constexpr int64_t kChunk = 4 * kGroups;

// Draws the four elements of each of `groups`, which are at most kGroups.
template <Distribution::Kind kKind, typename Real>
void DrawGroups(RandomKey key, uint64_t first, int64_t groups, Distribution of, Real* out) {
  Vectorised([=] {
    std::array<std::array<uint32_t, kGroups>, 4> words;
#pragma omp simd
    for (int64_t i = 0; i < groups; ++i) {
      const RandomWords drawn = Philox(key, first + i);
      words[0][i] = drawn.w0;
      words[1][i] = drawn.w1;
      words[2][i] = drawn.w2;
      words[3][i] = drawn.w3;
    }
    // For a Bernoulli value, this comparison of integers equals the one that Draw makes in fp64.
    const auto limit = static_cast<int32_t>(std::ceil(std::clamp(of.a, 0.0, 1.0) * 0x1p24));
    const auto value = [&](uint32_t even, uint32_t odd, bool is_odd) {
      if constexpr (kKind == Distribution::kBernoulli)
        return static_cast<int32_t>((is_odd ? odd : even) >> 8) < limit ? static_cast<Real>(of.b)
                                                                        : 0;
      return static_cast<Real>(Draw<kKind>(of, even, odd, is_odd));
    };
    for (int64_t i = 0; i < groups; ++i) {
      out[4 * i] = value(words[0][i], words[1][i], false);
      out[4 * i + 1] = value(words[0][i], words[1][i], true);
      out[4 * i + 2] = value(words[2][i], words[3][i], false);
      out[4 * i + 3] = value(words[2][i], words[3][i], true);
    }
  });
}

template <typename Real>
double SquaresOfBlock(const Real* values) {
  return Vectorised([=] {
    return SumByLanes<double>(kBlock, [=](int64_t i) { return double{values[i]} * values[i]; });
  });
}

// Adds elements [begin, end) of a block to a sketch. `values` points to element `begin`. `sums` is
// twice as long as a sketch, so that no index has to wrap around.
template <typename Real>
void SketchBlock(const Real* values, int64_t block, int begin, int end, double* sums) {
  double* const turned = sums + SketchWord(block, 2) % kSketchSize;
  for (int word = 0; word < 2; ++word) {
    const uint64_t signs = SketchWord(block, word);
    const int64_t last = std::min(end, 64 * word + 64);
    for (int64_t i = std::max(begin, 64 * word); i < last; ++i) {
      const auto bits = std::bit_cast<uint64_t>(static_cast<double>(values[i - begin]));
      turned[i] += std::bit_cast<double>(bits ^ (signs >> (i & 63) << 63));
    }
  }
}

}  // namespace

template <typename Real>
void CpuLoops::FillRandom(Real* out, int64_t size, int64_t first, RandomKey key,
                          Distribution of) const {
  constexpr std::array kDrawers = {
      DrawGroups<Distribution::kUniform, Real>, DrawGroups<Distribution::kNormal, Real>,
      DrawGroups<Distribution::kBernoulli, Real>, DrawGroups<Distribution::kIntegers, Real>};
  std::array<Real, kChunk> values;
  for (int64_t done = 0; done < size;) {
    const int64_t skipped = (first + done) % 4;
    const int64_t count = std::min(kChunk - skipped, size - done);
    kDrawers.at(of.kind)(key, (first + done) / 4, (skipped + count + 3) / 4, of, values.data());
    std::copy_n(values.begin() + skipped, count, out + done);
    done += count;
  }
}

template <typename Real>
void CpuLoops::BlockSquares(const Real* values, int64_t size, double* sums) const {
  const int64_t whole = size / kBlock;
  for (int64_t i = 0; i < whole; ++i) sums[i] = SquaresOfBlock(values + i * kBlock);
  if (size % kBlock == 0) return;
  std::array<Real, kBlock> padded = {};
  std::copy(values + whole * kBlock, values + size, padded.begin());
  sums[whole] = SquaresOfBlock(padded.data());
}

void CpuLoops::AddExactly(const double* terms, int64_t size, int64_t* words) const {
  for (int64_t i = 0; i < size; ++i)
    SplitIntoWords(terms[i], [=](int word, uint32_t amount) { words[word] += amount; });
}

void CpuLoops::Roots(const int64_t* words, int64_t sums, double* roots) const {
  for (int64_t i = 0; i < sums; ++i) roots[i] = std::sqrt(ValueOfWords(words + i * kSumWords));
}

template <typename Bits>
void CpuLoops::Fingerprint(const Bits* values, int64_t size, int64_t first, uint64_t* sum) const {
  *sum += Vectorised([=] {
    uint64_t hashes = 0;
    uint64_t salt = SaltOf(first);
    for (int64_t i = 0; i < size; ++i, salt += kSaltStep) hashes += MixBits(values[i] ^ salt);
    return hashes;
  });
}

template <typename Real>
void CpuLoops::Sketch(const Real* values, int64_t size, int64_t first, double* sums) const {
  std::array<double, 2 * kSketchSize> rounds = {};
  for (int64_t done = 0; done < size;) {
    const int begin = (first + done) % kSketchSize;
    const int count = std::min<int64_t>(kSketchSize - begin, size - done);
    Vectorised([=, own = rounds.data()] {
      SketchBlock(values + done, (first + done) / kSketchSize, begin, begin + count, own);
    });
    done += count;
  }
  for (int i = 0; i < kSketchSize; ++i) sums[i] += rounds[i] + rounds[kSketchSize + i];
}

template void CpuLoops::FillRandom(float*, int64_t, int64_t, RandomKey, Distribution) const;
template void CpuLoops::BlockSquares(const float*, int64_t, double*) const;
template void CpuLoops::FillRandom(double*, int64_t, int64_t, RandomKey, Distribution) const;
template void CpuLoops::BlockSquares(const double*, int64_t, double*) const;
template void CpuLoops::Fingerprint(const uint8_t*, int64_t, int64_t, uint64_t*) const;
template void CpuLoops::Fingerprint(const uint16_t*, int64_t, int64_t, uint64_t*) const;
template void CpuLoops::Fingerprint(const uint32_t*, int64_t, int64_t, uint64_t*) const;
template void CpuLoops::Fingerprint(const uint64_t*, int64_t, int64_t, uint64_t*) const;
template void CpuLoops::Sketch(const float*, int64_t, int64_t, double*) const;
template void CpuLoops::Sketch(const double*, int64_t, int64_t, double*) const;

}  // namespace lockstep
