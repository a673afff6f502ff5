// lockstep::narrow_linear is aten::linear for a frozen weight that is stored in 16 bits. It casts
// the weight to the input's dtype in the forward and again in the backward, so that autograd keeps
// no wide copy of it.

#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace lockstep {
namespace {

struct CastTwice : torch::autograd::Function<CastTwice> {
  // NOLINTNEXTLINE(readability-identifier-naming)
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    context->save_for_backward({weight});
    context->saved_data["trains_bias"] = bias && bias->requires_grad();
    // A view that is made here could not be written in place later, and aten::linear may give one.
    return at::linear(input, weight.to(input.scalar_type()), bias).variable_data();
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const at::Tensor& gradient = gradients[0];
    torch::autograd::variable_list results(3);
    if (context->needs_input_grad(0))
      results[0] = gradient.matmul(context->get_saved_variables()[0].to(gradient.scalar_type()));
    if (context->saved_data["trains_bias"].toBool())
      results[2] = gradient.reshape({-1, gradient.size(-1)}).sum(0);
    return results;
  }
};

at::Tensor NarrowLinear(const at::Tensor& input, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias) {
  if (input.is_meta() || input.dtype() == weight.dtype())
    return at::linear(input, weight.to(input.scalar_type()), bias);
  return CastTwice::apply(input, weight, bias);
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("narrow_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
              NarrowLinear);
}

}  // namespace
}  // namespace lockstep
