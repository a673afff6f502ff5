// Fused kernels that work one row at a time, written once for the CPU and the GPU. Like the code in
// formulas.h, they give the same bits everywhere. Each kernel is a functor that is called for a row
// with `lanes`: the vector lanes or GPU threads that share the row's work. `lanes` offers:
//
//   Map(size, out, f, in...)        out[i] = f(i, in[i]...), computed in fp32.
//   MapTwo(size, a, b, f, in...)    Like Map, where f returns a Two with a[i] and b[i].
//   Sum(size, f, in...), Max(...)   The sum or maximum of f(in[i]...), in the fixed order that
//                                   formulas.h describes at kLanes.
//   Once(f)                         Calls f once for the whole row.
//   Split(count, size, f)           Calls f(lanes, k) for each of `count` parts of the row. Each
//                                   part may map `size` elements, but may not call Sum or Max.
//
// A Map may read what an earlier Map wrote only if a Sum or a Max lies between them.
#pragma once

#include <variant>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

struct Bf16 {
  uint16_t bits;
};

LOCKSTEP_FORMULA float Load(float value) { return value; }
LOCKSTEP_FORMULA float Load(Bf16 value) { return BitsAs<float>(uint32_t{value.bits} << 16); }
LOCKSTEP_FORMULA void Store(float value, float& place) { place = value; }

// Rounds to the nearest bf16, with ties to even.
LOCKSTEP_FORMULA void Store(float value, Bf16& place) {
  const auto bits = BitsAs<uint32_t>(value);
  place.bits = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Returns e^x for x ≤ 0, within 2 units in the last place. For x below -87 it returns 0.
LOCKSTEP_FORMULA float Exponential(float x) {
  // Adding this constant rounds a float to an integer, and leaves that integer in the lowest bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = std::fma(x, 1.44269504F, kRounder);
  const float halvings = shifted - kRounder;
  // ln 2 is split into two parts, so that the product with the first part is exact.
  const float rest = std::fma(halvings, 2.12194440e-4F, std::fma(halvings, -0.693359375F, x));
  // This minimax polynomial has a relative error below 4e-9. Summing its terms in pairs makes fewer
  // operations wait for one another.
  const float square = rest * rest;
  const float lower = std::fma(rest, 0.166665211F, 0.49999994F);
  const float higher = std::fma(square, 0.00138145674F, std::fma(rest, 0.008368738F, 0.041668389F));
  const float series = std::fma(square, std::fma(square, higher, lower), rest) + 1;
  return x < -87 ? 0 : series * BitsAs<float>((BitsAs<uint32_t>(shifted) + 127) << 23);
}

LOCKSTEP_FORMULA float Sigmoid(float x) {
  const float small = Exponential(-std::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

struct Two {
  float first;
  float second;
};

// Computes the RMS norm of each row, and saves the row's scale for the backward.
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
    const float squares = lanes.Sum(width, [](float value) { return value * value; }, in);
    const float scale = 1 / std::sqrt(squares / static_cast<float>(width) + epsilon);
    lanes.Map(
        width, y + row * width,
        [=](int64_t, float value, float gain) { return value * scale * gain; }, in, weight);
    lanes.Once([&] { scales[row] = scale; });
  }
};

// Computes the gradients of an RMS norm. Each call handles a group of kGroup rows, and adds up
// their terms of the weight's gradient. In all gradient kernels, `of_x` is the gradient of `x`.
struct RmsNormGradientRows {
  static constexpr int64_t kGroup = 16;

  const float* gradient;
  const float* x;
  const float* weight;
  const float* scales;
  float* of_x;
  float* of_weight;  // One row for each group.
  int64_t rows;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t group) const {
    float* sums = of_weight + group * width;
    lanes.Map(width, sums, [](int64_t) { return 0.0F; });
    for (int64_t row = group * kGroup; row < rows && row < (group + 1) * kGroup; ++row) {
      const float* in = x + row * width;
      const float* from = gradient + row * width;
      const float scale = scales[row];
      const auto projection = [=](float arriving, float gain, float value) {
        return arriving * gain * (value * scale);
      };
      const float along =
          lanes.Sum(width, projection, from, weight, in) / static_cast<float>(width);
      const auto gradients = [=](int64_t, float arriving, float gain, float value, float sum) {
        const float normed = value * scale;
        return Two{(arriving * gain - normed * along) * scale, sum + arriving * normed};
      };
      lanes.MapTwo(width, of_x + row * width, sums, gradients, from, weight, in, sums);
    }
  }
};

// Rotates each pair (i, i + half) of x, which is laid out as [samples, positions, heads, 2 × half].
// A row is one position of one sample.
template <typename Real>
struct RotationRows {
  const Real* x;
  const float* cosines;  // [angles, 2 × half], of which the first half is read.
  const float* sines;    // [angles, half].
  Real* y;
  int64_t angles;  // The tables' rows: the positions of one sample, or of all samples.
  int64_t heads;
  int64_t half;
  float direction;  // 1 in the forward, and -1 in the backward.

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const float* row_cosines = cosines + row % angles * 2 * half;
    const float* row_sines = sines + row % angles * half;
    const auto turn = [&](int64_t, float left, float right, float cosine, float sine) {
      return Two{left * cosine - right * (direction * sine),
                 right * cosine + left * (direction * sine)};
    };
    lanes.Split(heads, half, [&](Lanes part, int64_t head) {
      const int64_t at = (row * heads + head) * 2 * half;
      part.MapTwo(half, y + at, y + at + half, turn, x + at, x + at + half, row_cosines, row_sines);
    });
  }
};

template <typename Real>
struct SwiGluRows {
  const Real* gate;
  const Real* up;
  Real* y;
  int64_t width;
  int64_t stride;  // Of the rows of `gate` and `up`.

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const int64_t at = row * stride;
    lanes.Map(
        width, y + row * width,
        [](int64_t, float x, float factor) { return x * Sigmoid(x) * factor; }, gate + at, up + at);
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
  int64_t stride;  // Of the rows of all but `gradient`.

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const auto gradients = [](int64_t, float arriving, float x, float factor) {
      const float open = Sigmoid(x);
      const float passed = arriving * open;
      return Two{passed * factor * (1 + x * (1 - open)), passed * x};
    };
    const int64_t at = row * stride;
    lanes.MapTwo(width, of_gate + at, of_up + at, gradients, gradient + row * width, gate + at,
                 up + at);
  }
};

// For each row, writes the largest logit to `peaks`, and ln Σ e^(logit - peak) to `rests`. Their
// sum is the row's log-sum-exp.
template <typename Real>
struct LogSumExpRows {
  const Real* logits;
  float* peaks;
  float* rests;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t row) const {
    const Real* in = logits + row * width;
    const float peak = lanes.Max(width, [](float logit) { return logit; }, in);
    const float sum = lanes.Sum(width, [=](float logit) { return Exponential(logit - peak); }, in);
    lanes.Once([&] {
      peaks[row] = peak;
      rests[row] = sum != sum ? sum : static_cast<float>(Logarithm(sum));
    });
  }
};

// Computes the gradient of the logits from two gradients for each row: that of its log-sum-exp, and
// that of its logit at the index in `picks`.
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
    const float peak = peaks[row];
    const float rest = rests[row];
    const float factor = of_total[row];
    const float picked = of_pick[row];
    const auto pick = static_cast<int32_t>(picks[row]);
    const auto gradient = [=](int64_t i, float logit) {
      const float share = factor * Exponential(logit - peak - rest);
      return static_cast<int32_t>(i) == pick ? share + picked : share;
    };
    lanes.Map(width, of_logits + row * width, gradient, logits + row * width);
  }
};

// Adds up the routed rows of each token, in the order of `places`; see Routes in routed_rows.h.
template <typename Real>
struct CombiningRows {
  const Real* routed;
  const int64_t* places;
  const int64_t* columns;
  const float* weights;  // Null stands for ones.
  Real* y;
  int64_t choices;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t token) const {
    // With a loop of a fixed length, the compiler can vectorise along the row.
    if (choices == 1) return Add<1>(lanes, token);
    if (choices == 2) return Add<2>(lanes, token);
    if (choices == 4) return Add<4>(lanes, token);
    if (choices == 6) return Add<6>(lanes, token);
    if (choices == 8) return Add<8>(lanes, token);
    lanes.Map(width, y + token * width, [&](int64_t i) {
      float sum = 0;
      for (int64_t j = 0; j < choices; ++j) sum += WeightOf(token, j) * Load(RowOf(token, j)[i]);
      return sum;
    });
  }

  template <int kChoices, typename Lanes>
  LOCKSTEP_FORMULA void Add(Lanes lanes, int64_t token) const {
    // NOLINTBEGIN(modernize-avoid-c-arrays): the GPU's code cannot use std::array.
    const Real* rows[kChoices];
    float factors[kChoices];
    // NOLINTEND(modernize-avoid-c-arrays)
    for (int j = 0; j < kChoices; ++j) {
      rows[j] = RowOf(token, j);
      factors[j] = WeightOf(token, j);
    }
    lanes.Map(width, y + token * width, [&](int64_t i) {
      float sum = 0;
      for (int j = 0; j < kChoices; ++j) sum += factors[j] * Load(rows[j][i]);
      return sum;
    });
  }

  LOCKSTEP_FORMULA const Real* RowOf(int64_t token, int64_t j) const {
    return routed + places[token * choices + j] * width;
  }
  LOCKSTEP_FORMULA float WeightOf(int64_t token, int64_t j) const {
    return weights == nullptr ? 1 : weights[token * choices + columns[token * choices + j]];
  }
};

template <typename Real>
struct CombiningGradientRows {
  const Real* gradient;
  const Real* routed;
  const int64_t* places;
  const int64_t* columns;
  const float* weights;
  Real* of_routed;
  float* of_weights;
  int64_t choices;
  int64_t width;

  template <typename Lanes>
  LOCKSTEP_FORMULA void operator()(Lanes lanes, int64_t token) const {
    const Real* from = gradient + token * width;
    for (int64_t at = token * choices; at < (token + 1) * choices; ++at) {
      const int64_t choice = token * choices + columns[at];
      const float weight = weights[choice];
      const int64_t row = places[at] * width;
      lanes.Map(
          width, of_routed + row, [=](int64_t, float arriving) { return arriving * weight; }, from);
      const float dot = lanes.Sum(
          width, [](float arriving, float value) { return arriving * value; }, from, routed + row);
      lanes.Once([&] { of_weights[choice] = dot; });
    }
  }
};

using RowKernel =
    std::variant<RmsNormRows, RmsNormGradientRows, RotationRows<float>, RotationRows<Bf16>,
                 SwiGluRows<float>, SwiGluRows<Bf16>, SwiGluGradientRows<float>,
                 SwiGluGradientRows<Bf16>, LogSumExpRows<float>, LogSumExpRows<Bf16>,
                 LogitGradientRows<float>, LogitGradientRows<Bf16>, CombiningRows<float>,
                 CombiningRows<Bf16>, CombiningGradientRows<float>, CombiningGradientRows<Bf16>>;

// Runs a kernel on rows [begin, end).
void RunRowsOnCpu(const RowKernel& kernel, int64_t begin, int64_t end);

}  // namespace lockstep
