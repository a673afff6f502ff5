// Fused kernels that work a row at a time, written once for the CPU and the GPU. Each is a functor
// whose `lanes` share out a row: element i goes to lane i mod kLanes, and the lanes' sums are
// folded in halves. Like the other formulas, they give the same bits everywhere.
#pragma once

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

struct Bf16 {
  uint16_t bits;
};

LOCKSTEP_FORMULA float Load(float value) { return value; }
LOCKSTEP_FORMULA float Load(Bf16 value) { return BitsAs<float>(uint32_t{value.bits} << 16); }
LOCKSTEP_FORMULA void Store(float value, float& place) { place = value; }

// To the nearest, and of two to the even one.
LOCKSTEP_FORMULA void Store(float value, Bf16& place) {
  const auto bits = BitsAs<uint32_t>(value);
  place.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// e^x for x up to 0, within 2 units of the last place. Below -87 it is 0.
LOCKSTEP_FORMULA float Exponential(float x) {
  // Adding it rounds to an integer, which is left in the lowest bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + kRounder;
  const float halvings = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const float rest = x - halvings * 0.693359375F + halvings * 2.12194440e-4F;
  float series = 1.0F / 5040;
  series = series * rest + 1.0F / 720;
  series = series * rest + 1.0F / 120;
  series = series * rest + 1.0F / 24;
  series = series * rest + 1.0F / 6;
  series = series * rest + 0.5F;
  series = series * (rest * rest) + rest + 1;
  return x < -87 ? 0 : series * BitsAs<float>((BitsAs<uint32_t>(shifted) + 127) << 23);
}

LOCKSTEP_FORMULA float Sigmoid(float x) {
  const float small = Exponential(-std::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

struct RmsNormRows {
  const float* x;
  const float* weight;
  float* y;
  float* scales;
  int64_t width;
  float epsilon;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const float* in = x + row * width;
    const float squares = lanes.Sum(width, [&](int64_t i) { return in[i] * in[i]; });
    const float scale = 1 / std::sqrt(squares / static_cast<float>(width) + epsilon);
    lanes.Each(width, [&](int64_t i) { y[row * width + i] = in[i] * scale * weight[i]; });
    lanes.Each(1, [&](int64_t) { scales[row] = scale; });
  }
};

// A "row" is kGroup of the tensor's, and adds up their terms of the weight's gradient.
struct RmsNormGradientRows {
  static constexpr int64_t kGroup = 16;

  const float* gradient;
  const float* x;
  const float* weight;
  const float* scales;
  float* of_x;
  float* of_weight;  // By group, and 0 at first.
  int64_t rows;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t group) const {
    for (int64_t row = group * kGroup; row < rows && row < (group + 1) * kGroup; ++row) {
      const float* in = x + row * width;
      const float* from = gradient + row * width;
      const float scale = scales[row];
      const float along = lanes.Sum(width, [&](int64_t i) {
        return from[i] * weight[i] * (in[i] * scale);
      }) / static_cast<float>(width);
      lanes.Each(width, [&](int64_t i) {
        const float normed = in[i] * scale;
        of_x[row * width + i] = (from[i] * weight[i] - normed * along) * scale;
        of_weight[group * width + i] += from[i] * normed;
      });
    }
  }
};

// Turns each pair (i, i + half) of x, which is laid out as [samples, positions, heads, 2 × half].
// A row is one position of one sample.
struct RotationRows {
  const float* x;
  const float* cosines;  // [positions, 2 × half], of which the first half is read.
  const float* sines;    // [positions, half].
  float* y;
  int64_t positions;
  int64_t heads;
  int64_t half;
  float direction;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const float* cosine = cosines + row % positions * 2 * half;
    const float* sine = sines + row % positions * half;
    for (int64_t head = row * heads; head < (row + 1) * heads; ++head) {
      const float* in = x + head * 2 * half;
      float* out = y + head * 2 * half;
      lanes.Each(half, [&](int64_t i) {
        out[i] = in[i] * cosine[i] - in[i + half] * (direction * sine[i]);
        out[i + half] = in[i + half] * cosine[i] + in[i] * (direction * sine[i]);
      });
    }
  }
};

template <typename Real>
struct SwiGluRows {
  const Real* gate;
  const Real* up;
  Real* y;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    lanes.Each(width, [&](int64_t column) {
      const int64_t i = row * width + column;
      Store(Load(gate[i]) * Sigmoid(Load(gate[i])) * Load(up[i]), y[i]);
    });
  }
};

template <typename Real>
struct SwiGluGradientRows {
  const Real* gradient;
  const Real* gate;
  const Real* up;
  Real* of_gate;
  Real* of_up;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    lanes.Each(width, [&](int64_t column) {
      const int64_t i = row * width + column;
      const float x = Load(gate[i]);
      const float open = Sigmoid(x);
      const float passed = Load(gradient[i]) * open;
      Store(passed * Load(up[i]) * (1 + x * (1 - open)), of_gate[i]);
      Store(passed * x, of_up[i]);
    });
  }
};

// For each row of logits, its greatest and the logarithm of the sum of e^(logit - greatest).
template <typename Real>
struct LogSumExpRows {
  const Real* logits;
  float* peaks;
  float* rests;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const Real* in = logits + row * width;
    const float peak = lanes.Max(width, [&](int64_t i) { return Load(in[i]); });
    const float sum = lanes.Sum(width, [&](int64_t i) { return Exponential(Load(in[i]) - peak); });
    lanes.Each(1, [&](int64_t) {
      peaks[row] = peak;
      rests[row] = sum != sum ? sum : static_cast<float>(Logarithm(sum));
    });
  }
};

// The gradient of logits, from those of each row's log-sum-exp and of its logit number `picks`.
template <typename Real>
struct LogitGradientRows {
  const Real* logits;
  const float* peaks;
  const float* rests;
  const int64_t* picks;
  const float* of_total;
  const float* of_pick;
  Real* of_logits;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const Real* in = logits + row * width;
    const float peak = peaks[row];
    const float rest = rests[row];
    const float factor = of_total[row];
    const float picked = of_pick[row];
    const auto pick = static_cast<int32_t>(picks[row]);
    lanes.Each(width, [&](int64_t i) {
      const float share = factor * Exponential(Load(in[i]) - peak - rest);
      Store(static_cast<int32_t>(i) == pick ? share + picked : share, of_logits[row * width + i]);
    });
  }
};

// Runs a kernel on rows [begin, end).
template <typename Kernel>
void RunRowsOnCpu(const Kernel& kernel, int64_t begin, int64_t end);
// Queues it for all `rows` on a cudaStream_t.
template <typename Kernel>
void RunRowsOnGpu(const Kernel& kernel, int64_t rows, void* stream);

}  // namespace lockstep

#define LOCKSTEP_FOR_EACH_ROW_KERNEL(DO) \
  DO(RmsNormRows)                        \
  DO(RmsNormGradientRows)                \
  DO(RotationRows)                       \
  DO(SwiGluRows<float>)                  \
  DO(SwiGluRows<Bf16>)                   \
  DO(SwiGluGradientRows<float>)          \
  DO(SwiGluGradientRows<Bf16>)           \
  DO(LogSumExpRows<float>)               \
  DO(LogSumExpRows<Bf16>)                \
  DO(LogitGradientRows<float>)           \
  DO(LogitGradientRows<Bf16>)
