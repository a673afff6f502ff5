// The functions of one number that training applies to whole tensors. The fp32 versions are fast
// and vectorise, and the fp64 ones come from common/elementary.h.
#pragma once

#include <cmath>
#include <numbers>

#include "common/elementary.h"
#include "worker/engine/kernels/rows.h"

namespace lockstep {

inline double Exponential(double x) { return Exp(x); }

inline double Sigmoid(double x) {
  const double small = Exp(-std::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

// The standard normal distribution at one point.
template <typename Real>
struct Gaussian {
  Real cumulative;
  Real density;
};

inline constexpr double kGaussianPeak = std::numbers::inv_sqrtpi / std::numbers::sqrt2;

inline Gaussian<double> GaussianAt(double x) {
  return {Erfc(-x / std::numbers::sqrt2) / 2, kGaussianPeak * Exp(-x * x / 2)};
}

// The tail beyond |x| is e^(-x²/2) t P(t) with t = 1 / (1 + |x|/4), where P is a least-squares fit
// with a relative error below 7e-8.
inline Gaussian<float> GaussianAt(float x) {
  const float bell = Exponential(-0.5F * x * x);
  const float t = 1 / (1 + 0.25F * std::fabs(x));
  float series = 0.0269834641F;
#pragma GCC unroll 8
  for (const float coefficient : {-0.158950567F, 0.308866888F, -0.22046338F, 0.212002471F,
                                  0.0285013132F, 0.104901463F, 0.0983507708F, 0.099807553F})
    series = std::fma(series, t, coefficient);
  const float tail = series * t * bell;
  return {x < 0 ? tail : 1 - tail, static_cast<float>(kGaussianPeak) * bell};
}

// The value of an activation function, and its derivative.
template <typename Real>
struct Activation {
  Real value;
  Real slope;
};

template <typename Real>
Activation<Real> Gelu(Real x) {
  const Gaussian<Real> normal = GaussianAt(x);
  return {x * normal.cumulative, normal.cumulative + x * normal.density};
}

// GELU's approximation by tanh, written with (1 + tanh u) / 2 = sigmoid(2 u).
template <typename Real>
Activation<Real> GeluByTanh(Real x) {
  constexpr auto kLinear = static_cast<Real>(4 * kGaussianPeak);
  constexpr auto kCubic = static_cast<Real>(4 * kGaussianPeak * 0.044715);
  const Real open = Sigmoid(x * (kLinear + kCubic * x * x));
  const Real bend = x * open * (1 - open);
  return {x * open, open + bend * kLinear + 3 * kCubic * bend * x * x};
}

template <typename Real>
Activation<Real> Silu(Real x) {
  const Real open = Sigmoid(x);
  return {x * open, open * (1 + x * (1 - open))};
}

}  // namespace lockstep
