// The fused updates of AdamW and SGD, with LibTorch's formulas.
#include <torch/library.h>

#include "common/elementary.h"
#include "worker/engine/kernels/lanes.h"
#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/reals.h"

namespace lockstep {
namespace {

// Calls formula(elements...) for each index of the tensors, which it may write.
template <typename Real, typename Formula, typename... Others>
void UpdateElements(Formula formula, const at::Tensor& weight, const Others&... others) {
  TORCH_CHECK(weight.is_contiguous() &&
                  ((others.is_contiguous() && others.numel() == weight.numel()) && ...),
              "a portable update takes contiguous tensors of one size");
  const auto update = [=](int64_t begin, int64_t end, auto*... data) {
    Vectorised([=] { ForLanes(end - begin, [=](int64_t i) { formula(data[begin + i]...); }); });
  };
  InParallel(weight.numel(), 1, [&](int64_t begin, int64_t end) {
    update(begin, end, weight.data_ptr<Real>(), others.template data_ptr<Real>()...);
  });
}

void CheckPlainUpdate(bool maximises, const std::optional<at::Tensor>& scale,
                      const std::optional<at::Tensor>& overflow) {
  TORCH_CHECK(!maximises && !scale && !overflow, "a portable update has no maximize and no scaler");
}

void FusedAdamW(at::TensorList weights, at::TensorList gradients, at::TensorList means,
                at::TensorList squares, at::TensorList peaks, at::TensorList steps, double rate,
                double beta1, double beta2, double decay, double epsilon, bool is_amsgrad,
                bool maximises, const std::optional<at::Tensor>& scale,
                const std::optional<at::Tensor>& overflow) {
  CheckPlainUpdate(maximises, scale, overflow);
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto step = steps[i].item<double>();
    WithRealOf(weights[i], [&]<typename Real>(Real) {
      const auto real = [](double number) { return static_cast<Real>(number); };
      const auto average = [first = real(1 - beta1), kept = real(beta2), second = real(1 - beta2)](
                               Real gradient, Real& mean, Real& square) {
        mean += first * (gradient - mean);
        square = square * kept + second * gradient * gradient;
      };
      const auto move = [kept = real(1 - rate * decay), size = real(rate / (1 - Pow(beta1, step))),
                         correction = real(1 / std::sqrt(1 - Pow(beta2, step))),
                         floor = real(epsilon)](Real& weight, Real mean, Real square) {
        weight = weight * kept - size * mean / (std::sqrt(square) * correction + floor);
      };
      const auto plain = [=](Real& weight, Real gradient, Real& mean, Real& square) {
        average(gradient, mean, square);
        move(weight, mean, square);
      };
      const auto amsgrad = [=](Real& weight, Real gradient, Real& mean, Real& square, Real& peak) {
        average(gradient, mean, square);
        peak = peak > square ? peak : square;
        move(weight, mean, peak);
      };
      if (!is_amsgrad)
        return UpdateElements<Real>(plain, weights[i], gradients[i], means[i], squares[i]);
      UpdateElements<Real>(amsgrad, weights[i], gradients[i], means[i], squares[i], peaks[i]);
    });
  }
}

void FusedSgd(at::TensorList weights, at::TensorList gradients, at::TensorList velocities,
              double decay, double momentum, double rate, double dampening, bool is_nesterov,
              bool maximises, bool is_first, const std::optional<at::Tensor>& scale,
              const std::optional<at::Tensor>& overflow) {
  CheckPlainUpdate(maximises, scale, overflow);
  for (size_t i = 0; i < weights.size(); ++i) {
    WithRealOf(weights[i], [&]<typename Real>(Real) {
      const auto real = [](double number) { return static_cast<Real>(number); };
      const auto plain = [pull = real(decay), size = real(rate)](Real& weight, Real gradient) {
        weight -= size * (gradient + pull * weight);
      };
      const auto heavy = [=, pull = real(decay), size = real(rate), kept = real(momentum),
                          taken = real(1 - dampening)](Real& weight, Real gradient,
                                                       Real& velocity) {
        const Real slope = gradient + pull * weight;
        velocity = is_first ? slope : velocity * kept + taken * slope;
        weight -= size * (is_nesterov ? slope + kept * velocity : velocity);
      };
      if (momentum == 0) return UpdateElements<Real>(plain, weights[i], gradients[i]);
      UpdateElements<Real>(heavy, weights[i], gradients[i], velocities[i]);
    });
  }
}

TORCH_LIBRARY_IMPL(aten, PORTABLE_KEY, library) {
  library.impl("_fused_adamw_", FusedAdamW);
  library.impl("_fused_sgd_", FusedSgd);
}

}  // namespace
}  // namespace lockstep
