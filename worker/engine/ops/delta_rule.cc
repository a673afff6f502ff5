#include "worker/engine/ops/delta_rule.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The operator's arguments, in their order.
enum DeltaArgument : uint8_t { kQuery, kKey, kValue, kDecay, kBeta, kDeltaArguments };

// Turns [rows, length, heads, size] into [chunks, rows, heads, tokens, size]. An argument with no
// last dim gets one of size 1. The zeros that fill the last chunk leave the state as it is.
at::Tensor InChunks(const at::Tensor& x, at::ScalarType dtype) {
  const int64_t tokens = std::min(kDeltaChunkTokens, x.size(1));
  const at::Tensor wide = (x.dim() == 3 ? x.unsqueeze(3) : x).to(dtype);
  return at::constant_pad_nd(wide, {0, 0, 0, 0, 0, (tokens - x.size(1) % tokens) % tokens})
      .unflatten(1, {-1, tokens})
      .permute({1, 0, 3, 2, 4})
      .contiguous();
}

// Returns the results of one segment, and the state after it.
//
// Within a chunk that starts from the state S, let G be the running sum of the decay. The vector
// that token i writes is u_i = beta_i (value_i - exp(G_i) Sᵀ key_i - Σ_{j<i} exp(G_i - G_j)
// (key_i · key_j) u_j). That is a triangular system, which is linear in S. So it is solved for all
// chunks at once, and only a few products remain to be done in turn.
variable_list RunSegment(const variable_list& arguments, at::Tensor state) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto chunked = [&](DeltaArgument which) {
    return InChunks(arguments[which], state.scalar_type());
  };
  const at::Tensor query = chunked(kQuery);
  const at::Tensor key = chunked(kKey);
  const at::Tensor value = chunked(kValue);
  const at::Tensor beta = chunked(kBeta);
  const at::Tensor sums = chunked(kDecay).cumsum(3);
  // The first tril keeps exp from overflowing above the diagonal.
  const at::Tensor between = sums.sub(sums.mT()).tril().exp().tril();
  const at::Tensor since_start = sums.exp();
  const at::Tensor until_end = sums.slice(3, -1).sub(sums).exp();
  const std::vector<at::Tensor> solved =
      at::linalg_solve_triangular(key.matmul(key.mT()).mul(between).mul(beta),
                                  at::cat({value, key.mul(since_start)}, -1).mul(beta),
                                  /*upper=*/false, /*left=*/true, /*unitriangular=*/true)
          .split_with_sizes({value.size(-1), key.size(-1)}, -1);

  const auto from_values = solved[0].unbind();
  const auto from_state = solved[1].unbind();
  const auto readers = query.mul(since_start).unbind();
  const auto scores = query.matmul(key.mT()).mul(between).unbind();
  const auto writers = key.mul(until_end).mT().unbind();
  const auto fading = since_start.slice(3, -1).unbind();
  std::vector<at::Tensor> results;
  for (size_t chunk = 0; chunk < scores.size(); ++chunk) {
    const at::Tensor written = from_values[chunk].sub(from_state[chunk].matmul(state));
    results.push_back(readers[chunk].matmul(state).add(scores[chunk].matmul(written)));
    state = state.mul(fading[chunk]).add(writers[chunk].matmul(written));
  }
  const at::Tensor& given = arguments[kValue];
  return {at::cat(results, 2).slice(2, 0, given.size(1)).transpose(1, 2).to(given.scalar_type()),
          state};
}

at::Tensor SegmentOf(const at::Tensor& x, int64_t segment) {
  return x.slice(1, segment * kDeltaSegmentTokens, (segment + 1) * kDeltaSegmentTokens);
}

// NOLINTBEGIN(readability-identifier-naming)
struct DeltaRuleBySegments : torch::autograd::Function<DeltaRuleBySegments> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value, const at::Tensor& decay,
                            const at::Tensor& beta) {
    variable_list saved = {query, key, value, decay, beta};
    at::Tensor result = at::empty(value.sizes(), value.options());
    at::Tensor state = at::zeros({key.size(0), key.size(2), key.size(3), value.size(3)},
                                 value.options().dtype(at::toOpMathType(value.scalar_type())));
    for (int64_t segment = 0; segment * kDeltaSegmentTokens < value.size(1); ++segment) {
      variable_list arguments;
      for (size_t i = 0; i < kDeltaArguments; ++i)
        arguments.push_back(SegmentOf(saved[i], segment));
      saved.push_back(state);
      const variable_list outputs = RunSegment(arguments, state);
      SegmentOf(result, segment).copy_(outputs[0]);
      state = outputs[1];
    }
    context->save_for_backward(saved);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& of_result) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "the gated delta rule has no second derivative");
    const variable_list saved = context->get_saved_variables();
    variable_list gradients;
    for (size_t i = 0; i < kDeltaArguments; ++i)
      gradients.push_back(at::empty(saved[i].sizes(), saved[i].options()));
    at::Tensor of_state = at::zeros(saved.back().sizes(), saved.back().options());
    for (int64_t segment = std::ssize(saved) - kDeltaArguments; segment-- > 0;) {
      variable_list leaves;
      for (size_t i = 0; i < kDeltaArguments; ++i)
        leaves.push_back(SegmentOf(saved[i], segment).detach().requires_grad_());
      leaves.push_back(saved[kDeltaArguments + segment].detach().requires_grad_());
      variable_list outputs;
      {
        const c10::AutoGradMode records(true);
        outputs = RunSegment(leaves, leaves.back());
      }
      const variable_list found =
          torch::autograd::grad(outputs, leaves, {SegmentOf(of_result[0], segment), of_state});
      for (size_t i = 0; i < kDeltaArguments; ++i) SegmentOf(gradients[i], segment).copy_(found[i]);
      of_state = found.back();
    }
    return gradients;
  }
};
// NOLINTEND(readability-identifier-naming)

at::Tensor GatedDeltaRule(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& decay, const at::Tensor& beta) {
  TORCH_CHECK(key.dim() == 4 && value.dim() == 4 && query.sizes() == key.sizes() &&
                  decay.sizes() == key.sizes().slice(0, 3) &&
                  decay.sizes() == value.sizes().slice(0, 3) && beta.sizes() == decay.sizes(),
              "its arguments must agree in their rows, length and heads");
  return DeltaRuleBySegments::apply(query, key, value, decay, beta);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def(
      "gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor decay, Tensor beta) -> "
      "Tensor",
      GatedDeltaRule);
}

}  // namespace lockstep
