// Batch norm in two steps, between which slabs and micro-batches can add up their statistics.
//
// - lockstep::moments gives each channel's count, sum and sum of squares, as [1, 3, C] in fp64.
// - lockstep::batch_coefficients takes the moments of all blocks, updates the running statistics,
//   and gives the factor and the offset that normalise the input, ready to broadcast.

#include <ATen/OpMathType.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<at::Tensor>;

at::Tensor AlongChannels(const at::Tensor& vector, int64_t dims, at::ScalarType input_dtype) {
  std::vector<int64_t> shape(dims - 1, 1);
  shape[0] = -1;
  return vector.to(at::toOpMathType(input_dtype)).reshape(shape);
}

struct Moments : torch::autograd::Function<Moments> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    context->save_for_backward({x});
    const auto [mean, variance] =
        at::batch_norm_update_stats(x.to(at::toOpMathType(x.scalar_type())), {}, {}, 0);
    const at::Tensor wide = mean.to(at::kDouble);
    return at::stack({at::ones_like(wide), wide, wide.square().add(variance)})
        .unsqueeze(0)
        .mul(x.numel() / x.size(1));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    const auto of = [&](int64_t moment) {
      return AlongChannels(gradients[0][0][moment], x.dim(), x.scalar_type());
    };
    return {at::addcmul(of(1), x, of(2), 2)};
  }
};

std::tuple<at::Tensor, at::Tensor> Coefficients(
    const at::Tensor& moments, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& running_mean, const OptionalTensor& running_var, bool training,
    double momentum, double epsilon, int64_t dims, at::ScalarType dtype) {
  const at::Tensor total = moments.sum(0);
  const at::Tensor count = total[0].detach();
  at::Tensor mean = total[1].div(count);
  at::Tensor variance = total[2].div(count).sub(mean.square()).clamp_min(0);
  if (running_mean && running_var && training) {
    running_mean->lerp_(mean.detach().type_as(*running_mean), momentum);
    running_var->lerp_(variance.detach().mul(count).div(count.sub(1)).type_as(*running_var),
                       momentum);
  } else if (running_mean && running_var) {
    mean = running_mean->to(at::kDouble);
    variance = running_var->to(at::kDouble);
  }
  at::Tensor factor = variance.add(epsilon).rsqrt();
  if (weight) factor = factor.mul(*weight);
  at::Tensor offset = mean.mul(factor).neg();
  if (bias) offset = offset.add(*bias);
  return {AlongChannels(factor, dims, dtype), AlongChannels(offset, dims, dtype)};
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("moments(Tensor x) -> Tensor", [](const at::Tensor& x) { return Moments::apply(x); });
  library.def(
      "batch_coefficients(Tensor moments, Tensor? weight, Tensor? bias, Tensor? running_mean, "
      "Tensor? running_var, bool training, float momentum, float eps, int dims, ScalarType dtype) "
      "-> (Tensor, Tensor)",
      Coefficients);
}

}  // namespace

}  // namespace lockstep
