#include "worker/engine/kernels/routed_rows.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "worker/engine/kernels/row_launch.h"

namespace lockstep {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// `weights` may be undefined, which stands for ones.
Tensor AddUpRoutedRows(const Tensor& routed, const Tensor& weights, const Tensor& places,
                       const Tensor& columns) {
  Tensor y = routed.new_empty({places.size(0), routed.size(1)});
  WithTypeOf(routed, [&]<typename Real>(Real) {
    RunRows(routed, y.size(0),
            CombiningRows<Real>{Data<Real>(routed), Data<int64_t>(places), Data<int64_t>(columns),
                                weights.defined() ? Data(weights) : nullptr, Data<Real>(y),
                                places.size(1), y.size(1)});
  });
  return y;
}

struct FusedSpreading : torch::autograd::Function<FusedSpreading> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Routes& routes) {
    context->save_for_backward({routes.places, routes.columns});
    return x.index_select(0, routes.tokens);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = SavedIn(context);
    return {AddUpRoutedRows(gradients[0].contiguous(), {}, saved[0], saved[1]), {}};
  }
};

struct FusedCombining : torch::autograd::Function<FusedCombining> {
  static Tensor forward(AutogradContext* context, const Tensor& routed, const Tensor& weights,
                        const Routes& routes) {
    context->save_for_backward({routed, weights, routes.places, routes.columns});
    return AddUpRoutedRows(routed, weights, routes.places, routes.columns);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = SavedIn(context);
    const Tensor gradient = gradients[0].contiguous();
    const Tensor of_routed = at::empty_like(saved[0]);
    const Tensor of_weights = at::empty_like(saved[1]);
    WithTypeOf(gradient, [&]<typename Real>(Real) {
      RunRows(of_routed, gradient.size(0),
              CombiningGradientRows<Real>{Data<Real>(gradient), Data<Real>(saved[0]),
                                          Data<int64_t>(saved[2]), Data<int64_t>(saved[3]),
                                          Data(saved[1]), Data<Real>(of_routed), Data(of_weights),
                                          of_weights.size(1), gradient.size(1)});
    });
    return {of_routed, of_weights, {}};
  }
};

}  // namespace

// The host needs the loads anyway, so it also sorts the choices, by counting.
Routes::Routes(const Tensor& choices, int64_t experts) : loads(experts) {
  const Tensor on_host = choices.cpu().contiguous();
  const std::span chosen(on_host.const_data_ptr<int64_t>(), on_host.numel());
  for (const int64_t expert : chosen) {
    TORCH_CHECK(expert >= 0 && expert < experts, "a token has chosen expert ", expert, " of ",
                experts);
    ++loads[expert];
  }
  std::vector<int64_t> next(experts);
  std::exclusive_scan(loads.begin(), loads.end(), next.begin(), int64_t{0});

  const int64_t count = std::ssize(chosen);
  const int64_t width = choices.size(1);
  const Tensor all = at::empty({3, count}, at::kLong);
  auto* table = all.data_ptr<int64_t>();
  std::vector<std::pair<int64_t, int64_t>> of_token(width);
  for (int64_t first = 0; first < count; first += width) {
    for (int64_t column = 0; column < width; ++column) {
      of_token[column] = {next[chosen[first + column]]++, column};
      table[of_token[column].first] = first / width;
    }
    std::ranges::sort(of_token);
    for (int64_t j = 0; j < width; ++j)
      std::tie(table[count + first + j], table[2 * count + first + j]) = of_token[j];
  }
  const Tensor there =
      choices.is_cuda() ? all.pin_memory().to(choices.device(), /*non_blocking=*/true) : all;
  tokens = there[0];
  places = there[1].view(choices.sizes());
  columns = there[2].view(choices.sizes());
}

Tensor SpreadRows(const Tensor& x, const Routes& routes) {
  return HasKernel(x, true) ? FusedSpreading::apply(x, routes) : x.index_select(0, routes.tokens);
}

Tensor CombineRows(const Tensor& routed, const Tensor& weights, const Routes& routes) {
  const Tensor wide = weights.to(at::toOpMathType(routed.scalar_type()));
  if (HasKernel(routed, true))
    return FusedCombining::apply(routed.contiguous(), wide.contiguous(), routes);
  const Tensor terms = routed.index_select(0, routes.places.view(-1))
                           .unflatten(0, routes.places.sizes())
                           .mul(wide.gather(1, routes.columns).unsqueeze(2));
  Tensor sum;
  for (const Tensor& term : terms.unbind(1)) sum = sum.defined() ? sum.add(term) : term;
  return sum.to(routed.scalar_type());
}

}  // namespace lockstep
