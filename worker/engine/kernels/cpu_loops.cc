#include "worker/engine/kernels/cpu_loops.h"

#include <algorithm>
#include <array>
#include <bit>

#include "worker/engine/kernels/exact_sum.h"
#include "worker/engine/kernels/vectorised.h"

namespace lockstep {
namespace {

constexpr int64_t kGroups = 64;
constexpr int64_t kChunk = 4 * kGroups;

VECTORISED void DrawWords(RandomKey key, uint64_t first_group, RandomWords* words) {
  for (int64_t i = 0; i < kGroups; ++i) words[i] = Philox(key, first_group + i);
}

template <Distribution::Kind kKind, typename Real>
VECTORISED void DrawValues(const RandomWords* words, Distribution of, Real* out) {
  for (int64_t i = 0; i < kGroups; ++i) {
    out[4 * i] = static_cast<Real>(Draw<kKind>(of, words[i].w0, words[i].w1, false));
    out[4 * i + 1] = static_cast<Real>(Draw<kKind>(of, words[i].w0, words[i].w1, true));
    out[4 * i + 2] = static_cast<Real>(Draw<kKind>(of, words[i].w2, words[i].w3, false));
    out[4 * i + 3] = static_cast<Real>(Draw<kKind>(of, words[i].w2, words[i].w3, true));
  }
}

template <typename Real>
VECTORISED double SquaresOfBlock(const Real* values) {
  std::array<double, kLanes> lanes = {};
  for (int64_t row = 0; row < kBlock; row += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const double value = values[row + lane];
      lanes[lane] += value * value;
    }
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

template <typename Bits>
VECTORISED uint64_t SumOfHashes(const Bits* values, int64_t size, int64_t first) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < size; ++i) sum += HashElement(first + i, values[i]);
  return sum;
}

// Adds elements [begin, end) of a block to a sketch. `values` points to element `begin`. `sums` is
// twice as long as a sketch, so that no index has to wrap around.
template <typename Real>
VECTORISED void SketchBlock(const Real* values, int64_t block, int begin, int end, double* sums) {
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
      DrawValues<Distribution::kUniform, Real>, DrawValues<Distribution::kNormal, Real>,
      DrawValues<Distribution::kBernoulli, Real>, DrawValues<Distribution::kIntegers, Real>};
  std::array<RandomWords, kGroups> words;
  std::array<Real, kChunk> values;
  for (int64_t done = 0; done < size;) {
    const int64_t skipped = (first + done) % 4;
    const int64_t count = std::min(kChunk - skipped, size - done);
    DrawWords(key, (first + done) / 4, words.data());
    kDrawers.at(of.kind)(words.data(), of, values.data());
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
  *sum += SumOfHashes(values, size, first);
}

template <typename Real>
void CpuLoops::Sketch(const Real* values, int64_t size, int64_t first, double* sums) const {
  std::array<double, 2 * kSketchSize> rounds = {};
  for (int64_t done = 0; done < size;) {
    const int begin = (first + done) % kSketchSize;
    const int count = std::min<int64_t>(kSketchSize - begin, size - done);
    SketchBlock(values + done, (first + done) / kSketchSize, begin, begin + count, rounds.data());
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
