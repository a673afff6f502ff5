// Operators of the Llama family that take fewer passes over memory than autograd's own formulas.
// They have no second derivative.
//
// - lockstep::rotate is rotary position embedding: it turns each pair (i, i + size / 2) of the last
//   dim.
// - lockstep::rms_norm is aten::rms_norm over the last dim.
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// `cosines` spans the last dim, and `sines` half of it.
at::Tensor Turn(const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines,
                double direction) {
  at::Tensor turned = x.mul(cosines);
  const std::vector<at::Tensor> from = x.chunk(2, -1);
  const std::vector<at::Tensor> to = turned.chunk(2, -1);
  to[0].addcmul_(from[1], sines, -direction);
  to[1].addcmul_(from[0], sines, direction);
  return turned;
}

struct Rotate : torch::autograd::Function<Rotate> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& cosines, const at::Tensor& sines) {
    context->save_for_backward({cosines, sines});
    return Turn(x, cosines, sines, 1);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {Turn(gradients[0], saved[0], saved[1], -1), {}, {}};
  }
};

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            double epsilon) {
    const at::Tensor scale = at::linalg_vector_norm(x, 2, -1, /*keepdim=*/true)
                                 .square_()
                                 .div_(x.size(-1))
                                 .add_(epsilon)
                                 .rsqrt_();
    context->save_for_backward({x, weight, scale});
    return x.mul(scale).mul_(weight);
  }

  // Layer norm's fused backward at a mean of 0 differs only in that it centres the gradient.
  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[1];
    const at::Tensor& scale = saved[2];
    const at::Tensor gradient = gradients[0].contiguous();
    const auto [of_x, of_weight, unused] =
        at::native_layer_norm_backward(gradient, saved[0], weight.sizes(), at::zeros_like(scale),
                                       scale, weight, {}, {true, true, false});
    const at::Tensor centre = gradient.matmul(weight).unsqueeze_(-1).mul_(scale);
    return {of_x.add_(centre, 1 / static_cast<double>(weight.numel())), of_weight, {}};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("rotate(Tensor x, Tensor cosines, Tensor sines) -> Tensor",
              [](const at::Tensor& x, const at::Tensor& cosines, const at::Tensor& sines) {
                return Rotate::apply(x, cosines, sines);
              });
  library.def("rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor",
              [](const at::Tensor& x, const at::Tensor& weight, double epsilon) {
                const at::Tensor wide = x.to(weight.scalar_type());
                // On a GPU the stock operator is fused already.
                return x.is_cpu() ? RmsNorm::apply(wide.contiguous(), weight, epsilon)
                                  : at::rms_norm(wide, weight.sizes(), weight, epsilon);
              });
}

}  // namespace lockstep
