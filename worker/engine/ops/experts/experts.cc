#include "worker/engine/ops/experts/experts.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "worker/engine/kernels/routed_rows.h"
#include "worker/engine/ops/experts/service.h"

namespace lockstep {
namespace {

struct ServedByExperts : torch::autograd::Function<ServedByExperts> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  // NOLINTNEXTLINE(readability-identifier-naming)
  static at::Tensor forward(Context* context, const at::Tensor& routed, const at::Tensor& up,
                            const std::optional<at::Tensor>& up_bias, const at::Tensor& down,
                            const std::optional<at::Tensor>& down_bias,
                            const c10::intrusive_ptr<ExpertService>& service) {
    const Tensors stacks = {up, up_bias.value_or(at::Tensor()), down,
                            down_bias.value_or(at::Tensor())};
    context->save_for_backward(stacks);
    context->saved_data["service"] = c10::IValue::make_capsule(service);
    return service->Forward(routed, stacks);
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static Tensors backward(Context* context, const Tensors& gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "experts have no second derivative");
    Tensors results = c10::static_intrusive_pointer_cast<ExpertService>(
                          std::exchange(context->saved_data["service"], {}).toCapsule())
                          ->Backward(gradients[0].contiguous(), context->get_saved_variables());
    results.emplace_back();
    return results;
  }
};

void CheckExpertShapes(const torch::jit::Stack& stack) {
  const at::Tensor& input = stack[kExpertsInput].toTensor();
  const at::Tensor& choices = stack[kExpertsChoices].toTensor();
  TORCH_CHECK(input.dim() == 2 && choices.dim() == 2 && choices.scalar_type() == at::kLong &&
                  choices.size(0) == input.size(0) &&
                  choices.sizes() == stack[kExpertsWeights].toTensor().sizes(),
              "its input of ", input.sizes(), " does not fit the choices ", choices.sizes());
}

}  // namespace

void RunExperts(const ExpertPeers& peers, torch::jit::Stack& stack) {
  CheckExpertShapes(stack);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto setting = std::span(stack).subspan(kExpertsTensors);
  const Routes routes(stack[kExpertsChoices].toTensor(), setting[0].toInt());
  const at::Tensor routed = SpreadRows(stack[kExpertsInput].toTensor(), routes);
  const auto service = c10::make_intrusive<ExpertService>(
      peers, routes.loads,
      ExpertService::Settings{
          .is_transposed = setting[1].toBool(),
          .gate = {setting[2].toStringRef(), setting[3].toStringRef(), setting[4].toDouble(),
                   setting[5].toOptional<double>(), setting[6].toBool(), setting[7].toDouble()},
          .adds_down_bias = setting[8].toBool(),
          .differentiates_rows = routed.requires_grad()});
  const at::Tensor results = ServedByExperts::apply(
      routed, stack[kExpertsUp].toTensor(), stack[kExpertsUpBias].toOptional<at::Tensor>(),
      stack[kExpertsDown].toTensor(), stack[kExpertsDownBias].toOptional<at::Tensor>(), service);
  stack = {CombineRows(results, stack[kExpertsWeights].toTensor(), routes)};
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  // It has no kernel, as it needs the rank's peers: Call runs it.
  library.def(
      "experts(Tensor input, Tensor choices, Tensor weights, Tensor up, Tensor? up_bias, "
      "Tensor down, Tensor? down_bias, int experts, bool is_transposed, str layout, "
      "str activation, float slope, float? limit, bool limits_activation, float offset, "
      "bool adds_down_bias=True) -> Tensor");
}

}  // namespace lockstep
