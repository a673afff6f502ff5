#include "worker/engine/graph/operators.h"

#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/mesh/random_stream.h"

namespace lockstep {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor DrawLike(at::IntArrayRef shape, const at::Tensor& like, Distribution of,
                    at::IntArrayRef place) {
  at::Tensor drawn = at::empty(shape, like.options());
  const RandomKey key = {static_cast<uint64_t>(place.at(0)), static_cast<uint64_t>(place.at(1))};
  const int64_t first_row = place.at(2);
  const int64_t rows = place.at(3);
  // A tensor that the rows do not divide has no batch dim, and all tiles share it.
  FillRandom(drawn, drawn.numel() % rows == 0 ? drawn.numel() / rows * first_row : 0, key, of);
  return drawn;
}

at::Tensor& FillRandomInPlace(at::Tensor& self, int64_t kind, double a, double b,
                              at::IntArrayRef place) {
  return self.copy_(
      DrawLike(self.sizes(), self, {static_cast<Distribution::Kind>(kind), a, b}, place));
}

at::Tensor Dropout(const at::Tensor& input, double p, bool train, bool by_channel,
                   at::IntArrayRef place) {
  TORCH_CHECK(p >= 0 && p <= 1, "the dropout probability is ", p);
  if (!train || p == 0) return input;
  std::vector<int64_t> shape = input.sizes().vec();
  for (size_t dim = 2; by_channel && dim < shape.size(); ++dim) shape[dim] = 1;
  const Distribution keep = {Distribution::kBernoulli, 1 - p, p < 1 ? 1 / (1 - p) : 0};
  return input.mul(DrawLike(shape, input, keep, place));
}

at::Tensor Attention(const at::Tensor& query, at::Tensor key, at::Tensor value, OptionalTensor mask,
                     double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa,
                     bool train, at::IntArrayRef place) {
  is_causal = is_causal && !mask;
  if (enable_gqa && key.size(-3) != query.size(-3)) {
    // In fp32 on CUDA only the unfused kernel, whose memory is quadratic, takes shared heads.
    key = key.repeat_interleave(query.size(-3) / key.size(-3), -3);
    value = value.repeat_interleave(query.size(-3) / value.size(-3), -3);
  }
  if (!train || dropout_p == 0) {
    return at::scaled_dot_product_attention(query, key, value, mask, 0, is_causal, scale);
  }
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  at::Tensor scores = query.mul(factor).matmul(key.transpose(-2, -1));
  if (is_causal) {
    mask = at::ones({query.size(-2), key.size(-2)}, query.options().dtype(at::kBool)).tril();
  }
  if (mask && mask->scalar_type() == at::kBool) {
    scores = scores.masked_fill(mask->logical_not(), -std::numeric_limits<double>::infinity());
  } else if (mask) {
    scores = scores.add(*mask);
  }
  return Dropout(at::_safe_softmax(scores, -1), dropout_p, true, false, place).matmul(value);
}

OptionalTensor CausalMask(const at::Tensor& input_ids, const OptionalTensor& attention_mask,
                          int64_t window) {
  const int64_t length = input_ids.size(1);
  const bool is_windowed = window > 0 && window < length;
  if (!attention_mask && !is_windowed) return std::nullopt;
  at::Tensor mask = at::ones({1, 1, length, length}, input_ids.options().dtype(at::kBool)).tril();
  if (is_windowed) mask = mask.triu(1 - window);
  return attention_mask ? mask.logical_and(attention_mask->view({-1, 1, 1, length})) : mask;
}

}  // namespace

std::vector<int64_t> RandomPlace(uint64_t seed, int64_t step, int64_t site, int64_t first_row,
                                 int64_t rows) {
  const RandomKey key = RandomStream(seed, step, site).key();
  return {static_cast<int64_t>(key.seed), static_cast<int64_t>(key.counter), first_row, rows};
}

// All are composites of stock operators, so autograd needs nothing more.
TORCH_LIBRARY(lockstep, library) {
  library.def(
      "fill_random_(Tensor(a!) self, int kind, float a, float b, int[] place) -> Tensor(a!)",
      FillRandomInPlace);
  library.def(
      "dropout(Tensor(a) input, float p, bool train, bool by_channel, int[] place) -> Tensor(a)",
      Dropout);
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
      "bool is_causal, float? scale, bool enable_gqa, bool train, int[] place) -> Tensor",
      Attention);
  library.def("causal_mask(Tensor input_ids, Tensor? attention_mask, int window) -> Tensor?",
              CausalMask);
}

}  // namespace lockstep
