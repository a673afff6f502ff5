// The operators that work element by element, and round more than once.
#include <ATen/ScalarOps.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/result_type.h>
#include <torch/library.h>

#include "worker/engine/portable/elementwise.h"
#include "worker/engine/portable/loops/functions.h"

namespace lockstep {
namespace {

using at::Scalar;
using at::Tensor;

// Registers an operator of one tensor.
template <typename Formula>
void DefineUnary(torch::Library& library, const char* name, Formula /*formula*/) {
  library.impl(name, [](const Tensor& x) { return MapElements(x.scalar_type(), Formula(), x); });
}

// Registers an operator that multiplies a gradient by `slope` of a tensor.
template <typename Slope>
void DefineGradient(torch::Library& library, const char* name, Slope /*slope*/) {
  library.impl(name, [](const Tensor& gradient, const Tensor& x) {
    return MapElements(
        at::result_type(gradient, x), [](auto arriving, auto at) { return arriving * Slope()(at); },
        gradient, x);
  });
}

// Calls `body` with a function that gives the Activation of GELU or of its approximation.
template <typename Body>
Tensor WithGelu(std::string_view approximation, Body body) {
  TORCH_CHECK(approximation == "none" || approximation == "tanh",
              "GELU's approximation must be none or tanh");
  return approximation == "none" ? body([](auto x) { return Gelu(x); })
                                 : body([](auto x) { return GeluByTanh(x); });
}

Tensor PowerOfTensors(const Tensor& base, const Tensor& exponent) {
  const at::ScalarType dtype = at::result_type(base, exponent);
  if (c10::isFloatingType(dtype))
    return MapElements(dtype, [](double x, double y) { return Pow(x, y); }, base, exponent);
  const StockScope stock;
  return at::pow(base, exponent);
}

// The exponents that norms, activations and their gradients use have formulas of their own.
Tensor PowerByNumber(const Tensor& base, const Scalar& exponent) {
  const at::ScalarType dtype = at::result_type(base, exponent);
  if (!c10::isFloatingType(dtype)) {
    const StockScope stock;
    return at::pow(base, exponent);
  }
  const auto map = [&](auto formula) { return MapElements(dtype, formula, base); };
  const double y = exponent.toDouble();
  if (y == 1) return base.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  if (y == 2) return map([](auto x) { return x * x; });
  if (y == 3) return map([](auto x) { return x * x * x; });
  if (y == 0.5) return map([](auto x) { return std::sqrt(x); });
  if (y == -0.5) return map([](auto x) { return 1 / std::sqrt(x); });
  return map([y](double x) { return Pow(x, y); });
}

// LibTorch's vector loops and their tails choose differently between 0 and -0.
template <bool kIsMaximum>
Tensor Extreme(const Tensor& a, const Tensor& b) {
  const at::ScalarType dtype = at::result_type(a, b);
  if (!c10::isFloatingType(dtype)) {
    const StockScope stock;
    return kIsMaximum ? at::maximum(a, b) : at::minimum(a, b);
  }
  return MapElements(
      dtype, [](auto x, auto y) { return (kIsMaximum ? y > x : y < x) || std::isnan(y) ? y : x; },
      a, b);
}

Tensor Interpolate(const Tensor& start, const Tensor& end, const Tensor& weight) {
  const auto formula = [](auto from, auto to, auto share) {
    return std::fabs(share) < 0.5F ? from + share * (to - from) : to - (to - from) * (1 - share);
  };
  return MapElements(start.scalar_type(), formula, start, end, weight);
}

Tensor& FillRange(const Scalar& start, const Scalar& end, const Scalar& step, Tensor& out) {
  {
    // LibTorch checks the arguments and sets the size. Its floats depend on its vectors' width.
    const StockScope stock;
    at::arange_out(out, start, end, step);
  }
  if (!out.is_floating_point()) return out;
  const Tensor counts = at::arange(out.numel(), out.options().dtype(at::kLong)).to(at::kDouble);
  return out.copy_(counts.mul(step).add(start).view(out.sizes()));
}

double Softplus(double x) { return std::max(x, 0.0) + Log1p(Exp(-std::fabs(x))); }

// A function that takes a double is computed in fp64, and rounded once.
TORCH_LIBRARY_IMPL(aten, PORTABLE_KEY, library) {
  DefineUnary(library, "exp", [](double x) { return Exp(x); });
  DefineUnary(library, "expm1", [](double x) { return Expm1(x); });
  DefineUnary(library, "log", [](double x) { return Log(x); });
  DefineUnary(library, "log1p", [](double x) { return Log1p(x); });
  DefineUnary(library, "sin", [](double x) { return Sin(x); });
  DefineUnary(library, "cos", [](double x) { return Cos(x); });
  DefineUnary(library, "tanh", [](double x) { return Tanh(x); });
  DefineUnary(library, "erf", [](double x) { return Erf(x); });
  DefineUnary(library, "sqrt", [](auto x) { return std::sqrt(x); });
  DefineUnary(library, "rsqrt", [](auto x) { return 1 / std::sqrt(x); });
  DefineUnary(library, "sigmoid", [](auto x) { return Sigmoid(x); });
  DefineUnary(library, "silu", [](auto x) { return Silu(x).value; });
  DefineGradient(library, "tanh_backward", [](auto y) { return 1 - y * y; });
  DefineGradient(library, "sigmoid_backward", [](auto y) { return (1 - y) * y; });
  DefineGradient(library, "silu_backward", [](auto x) { return Silu(x).slope; });

  library.impl("gelu", [](const Tensor& x, std::string_view approximation) {
    return WithGelu(approximation, [&](auto gelu) {
      return MapElements(x.scalar_type(), [=](auto at) { return gelu(at).value; }, x);
    });
  });
  library.impl(
      "gelu_backward", [](const Tensor& gradient, const Tensor& x, std::string_view approximation) {
        return WithGelu(approximation, [&](auto gelu) {
          const auto formula = [=](auto arriving, auto at) { return arriving * gelu(at).slope; };
          return MapElements(at::result_type(gradient, x), formula, gradient, x);
        });
      });
  library.impl("softplus", [](const Tensor& x, const Scalar& beta, const Scalar& threshold) {
    const auto formula = [b = beta.toDouble(), limit = threshold.toDouble()](double at) {
      return b * at > limit ? at : Softplus(b * at) / b;
    };
    return MapElements(x.scalar_type(), formula, x);
  });
  library.impl("softplus_backward", [](const Tensor& gradient, const Tensor& x, const Scalar& beta,
                                       const Scalar& threshold) {
    const auto formula = [b = beta.toDouble(), limit = threshold.toDouble()](double arriving,
                                                                             double at) {
      return b * at > limit ? arriving : arriving * Sigmoid(b * at);
    };
    return MapElements(at::result_type(gradient, x), formula, gradient, x);
  });
  // The second result is a buffer for the backward, which ours does not need.
  library.impl("log_sigmoid_forward", [](const Tensor& x) {
    return std::tuple(MapElements(
                          x.scalar_type(), [](double at) { return -Softplus(-at); }, x),
                      x.new_empty({0}));
  });
  library.impl("log_sigmoid_backward", [](const Tensor& gradient, const Tensor& x, const Tensor&) {
    return gradient.mul(x.neg().sigmoid());
  });

  library.impl("pow.Tensor_Tensor", PowerOfTensors);
  library.impl("pow.Tensor_Scalar", PowerByNumber);
  library.impl("pow_.Scalar", [](Tensor& base, const Scalar& exponent) -> Tensor& {
    return base.copy_(PowerByNumber(base, exponent));
  });
  library.impl("pow.Scalar", [](const Scalar& base, const Tensor& exponent) {
    return PowerOfTensors(at::native::wrapped_scalar_tensor(base), exponent);
  });
  library.impl("maximum", Extreme<true>);
  library.impl("minimum", Extreme<false>);
  library.impl("lerp.Tensor", Interpolate);
  library.impl("lerp.Scalar", [](const Tensor& start, const Tensor& end, const Scalar& weight) {
    return Interpolate(start, end, at::native::wrapped_scalar_tensor(weight));
  });
  library.impl("addcmul", [](const Tensor& x, const Tensor& a, const Tensor& b,
                             const Scalar& factor) { return x.add(a.mul(b), factor); });
  library.impl("mse_loss", [](const Tensor& x, const Tensor& target, int64_t reduction) {
    const Tensor squares = x.sub(target).square();
    return reduction == at::Reduction::None   ? squares
           : reduction == at::Reduction::Mean ? squares.mean()
                                              : squares.sum();
  });
  library.impl("mse_loss_backward", [](const Tensor& gradient, const Tensor& x,
                                       const Tensor& target, int64_t reduction) {
    const Tensor differences = x.sub(target);
    const int64_t count = reduction == at::Reduction::Mean ? differences.numel() : 1;
    return differences.mul(2 / static_cast<double>(count)).mul(gradient);
  });
  library.impl("arange.start_out", FillRange);
}

}  // namespace
}  // namespace lockstep
