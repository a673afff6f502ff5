#include "worker/engine/ops/unfused_attention.h"

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <limits>

#include "worker/engine/ops/attention.h"
#include "worker/engine/ops/operators.h"

namespace lockstep {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Its tensors are the query, the key, the value, and sinks that may be undefined.
struct AttentionInBlocks : torch::autograd::Function<AttentionInBlocks> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensors PartsOf(const Tensors& all, const Band& band, int64_t first, int64_t end) {
    const int64_t keys = band.FirstKey(first);
    return {all[0].slice(2, first, end), all[1].slice(2, keys, end), all[2].slice(2, keys, end),
            all[3]};
  }

  static Tensor Block(const Tensors& parts, const Tensor& mask, Context* context) {
    const auto scale = context->saved_data["scale"].toOptional<double>();
    const ScoreChanges changes = {0, context->saved_data["softcap"].toOptional<double>(),
                                  parts[3].defined() ? OptionalTensor(parts[3]) : std::nullopt};
    if (changes.any())
      return BySeparateProducts({parts[0], parts[1], parts[2]}, mask, scale, changes, {});
    return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], mask, 0,
                                            /*is_causal=*/false, scale);
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static Tensor forward(Context* context, const Tensor& query, const Tensor& key,
                        const Tensor& value, const OptionalTensor& sinks, const Band& band,
                        std::optional<double> scale, std::optional<double> softcap) {
    const Tensors all = {query, key, value, sinks.value_or(Tensor()), band.documents};
    context->save_for_backward(all);
    context->saved_data = {{"scale", scale}, {"softcap", softcap}, {"window", band.window}};
    Tensors blocks;
    for (int64_t first = 0; first < query.size(2); first += kAttentionBlock) {
      const int64_t end = std::min(first + kAttentionBlock, query.size(2));
      blocks.push_back(
          Block(PartsOf(all, band, first, end), band.Mask(first, end, query), context));
    }
    return at::cat(blocks, 2);
  }

  // NOLINTNEXTLINE(readability-identifier-naming)
  static Tensors backward(Context* context, const Tensors& gradients) {
    const Tensors all = context->get_saved_variables();
    const Band band = {all[4], context->saved_data["window"].toInt()};
    const size_t count = all[3].defined() ? 4 : 3;
    Tensors sums(7);
    for (size_t i = 0; i < count; ++i)
      sums[i] = all[i].new_zeros(all[i].sizes(), at::toOpMathType(all[i].scalar_type()));
    for (int64_t first = 0; first < all[0].size(2); first += kAttentionBlock) {
      const int64_t end = std::min(first + kAttentionBlock, all[0].size(2));
      Tensors leaves = PartsOf(all, band, first, end);
      for (size_t i = 0; i < count; ++i) leaves[i] = leaves[i].detach().requires_grad_();
      const Tensor block = [&] {
        const c10::AutoGradMode mode(true);
        return Block(leaves, band.Mask(first, end, all[0]), context);
      }();
      leaves.resize(count);
      const Tensors found =
          torch::autograd::grad({block}, leaves, {gradients[0].slice(2, first, end).contiguous()});
      const Tensors parts = PartsOf(sums, band, first, end);
      for (size_t i = 0; i < count; ++i) parts[i].add_(found[i]);
    }
    return sums;
  }
};

}  // namespace

Tensor Band::Mask(int64_t first, int64_t end, const Tensor& like) const {
  const int64_t keys = FirstKey(first);
  Tensor mask = at::ones({end - first, end - keys}, like.options().dtype(at::kBool));
  mask = mask.tril(first - keys);
  if (window > 0) mask = mask.triu(first - keys + 1 - window);
  if (!documents.defined()) return mask;
  return mask.logical_and(documents.slice(1, first, end)
                              .unsqueeze(2)
                              .eq(documents.slice(1, keys, end).unsqueeze(1))
                              .unsqueeze(1));
}

Tensor BySeparateProducts(const Heads& in, const OptionalTensor& mask, std::optional<double> scale,
                          const ScoreChanges& changes, at::IntArrayRef place) {
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(in.query.size(-1))));
  Tensor scores = in.query.mul(factor).matmul(in.key.transpose(-2, -1));
  if (changes.softcap) scores = scores.div(*changes.softcap).tanh().mul(*changes.softcap);
  if (mask && mask->scalar_type() == at::kBool) {
    scores = scores.masked_fill(mask->logical_not(), -std::numeric_limits<double>::infinity());
  } else if (mask) {
    scores = scores.add(*mask);
  }
  {
    // CUDA's autocast would widen the softmax within this operator, whose backward then fails.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const int64_t keys = scores.size(-1);
    if (changes.sinks)
      scores =
          at::cat({scores, changes.sinks->view({-1, 1, 1}).expand_as(scores.slice(-1, 0, 1))}, -1);
    scores = at::_safe_softmax(scores, -1);
    if (changes.sinks) scores = scores.slice(-1, 0, keys);
  }
  return Dropout(scores, changes.dropout_p, /*train=*/true, /*by_channel=*/false, place)
      .matmul(in.value);
}

Tensor InBlocks(const Heads& in, const Band& band, std::optional<double> scale,
                const ScoreChanges& changes) {
  const at::DeviceType device = in.query.device().type();
  const at::ScalarType dtype = at::autocast::is_autocast_enabled(device)
                                   ? at::autocast::get_autocast_dtype(device)
                                   : in.query.scalar_type();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return AttentionInBlocks::apply(
      in.query.to(dtype), in.key.to(dtype), in.value.to(dtype),
      changes.sinks ? OptionalTensor(changes.sinks->to(dtype)) : std::nullopt, band, scale,
      changes.softcap);
}

}  // namespace lockstep
