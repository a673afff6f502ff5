// lockstep::expert_linear applies the linear maps of a mixture of experts, each to the tokens that
// are routed to it.
//
// `experts` has the shape [tokens, choices], and holds the experts that each token has chosen.
// `input` is [tokens, in] if all of a token's experts take the same row, and else [tokens, choices,
// in]. `weight` is [experts, out, in], or with `is_transposed` [experts, in, out]. The result is
// [tokens, choices, out]. An expert takes its tokens in their order, in one matrix product.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/searchsorted.h>
#include <torch/library.h>

namespace lockstep {
namespace {

// Counts the entries of `sorted` for each expert. The host waits for the device here.
std::vector<int64_t> LoadsOf(const at::Tensor& sorted, int64_t experts) {
  const at::Tensor starts = at::searchsorted(sorted, at::arange(experts, sorted.options())).cpu();
  const int64_t* start = starts.const_data_ptr<int64_t>();
  std::vector<int64_t> loads(experts);
  for (int64_t expert = 0; expert < experts; ++expert)
    loads[expert] = (expert + 1 < experts ? start[expert + 1] : sorted.numel()) - start[expert];
  return loads;
}

at::Tensor ExpertLinear(const at::Tensor& input, const at::Tensor& weight,
                        const at::Tensor& experts, bool is_transposed) {
  TORCH_CHECK(weight.dim() == 3 && experts.dim() == 2 && experts.scalar_type() == at::kLong &&
                  input.sizes().slice(0, input.dim() - 1) ==
                      experts.sizes().slice(0, input.dim() == 2 ? 1 : 2),
              "its input of ", input.sizes(), " does not fit the choices ", experts.sizes());
  const auto [sorted, order] = experts.flatten().sort(/*stable=*/std::optional(true), /*dim=*/0);
  const at::Tensor rows = input.dim() == 2 ? order.div(experts.size(1), "floor") : order;
  const std::vector<at::Tensor> groups =
      input.flatten(0, -2).index_select(0, rows).split_with_sizes(LoadsOf(sorted, weight.size(0)));
  // Unlike a select for each expert, unbind makes the weight's gradient only once.
  const std::vector<at::Tensor> matrices = weight.unbind(0);
  std::vector<at::Tensor> products;
  for (size_t expert = 0; expert < groups.size(); ++expert) {
    if (groups[expert].size(0) == 0) continue;
    const at::Tensor& matrix = matrices[expert];
    products.push_back(at::matmul(groups[expert], is_transposed ? matrix : matrix.t()));
  }
  return at::cat(products).index_select(0, order.argsort()).unflatten(0, experts.sizes());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def(
      "expert_linear(Tensor input, Tensor weight, Tensor experts, bool is_transposed) -> Tensor",
      ExpertLinear);
}

}  // namespace lockstep
