#include "worker/engine/graph/operators.h"

#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <c10/core/AutogradState.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include <cmath>
#include <limits>
#include <map>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/mesh/random.h"

namespace lockstep {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

// With `by_channel`, only dims 0 and 1 of `like` get values of their own.
at::Tensor DrawLike(const at::Tensor& like, bool by_channel, Distribution of,
                    at::IntArrayRef place) {
  constexpr size_t kFields = 4;
  std::vector<int64_t> shape = like.sizes().vec();
  for (size_t dim = 2; by_channel && dim < shape.size(); ++dim) shape[dim] = 1;
  at::Tensor drawn = at::empty(shape, like.options());

  // Each cut, from the innermost, places the runs in a tensor that is whole in its dim too.
  std::map<int64_t, at::IntArrayRef, std::greater<>> cuts;
  for (size_t at = kFields; at < place.size(); at += kFields) {
    if (!by_channel || place[at] < 2) cuts[place[at]] = place.slice(at + 1, kFields - 1);
  }
  std::vector<Run> runs = {{0, drawn.view(-1)}};
  for (const auto& [dim, cut] : cuts) {
    const int64_t inner = c10::multiply_integers(shape.begin() + dim + 1, shape.end());
    const Stripe stripe = {cut[1] * inner, cut[2] * inner, shape[dim] / cut[0] * inner};
    for (const Run& run : std::exchange(runs, {})) {
      std::ranges::copy(Run{run.first, run.values, stripe}.Unstriped(), std::back_inserter(runs));
    }
    shape[dim] = cut[0] * cut[1];
  }
  const RandomKey key = {static_cast<uint64_t>(place.at(0)), static_cast<uint64_t>(place.at(1))};
  const int64_t elements = c10::multiply_integers(shape);
  const int64_t rows = place.at(3);
  // A tensor that the rows do not divide has no batch dim, and all tiles share it.
  const int64_t start = elements % rows == 0 ? elements / rows * place.at(2) : 0;
  for (const Run& run : runs) FillRandom(run.values, start + run.first, key, of);
  return drawn;
}

at::Tensor& FillRandomInPlace(at::Tensor& self, int64_t kind, double a, double b,
                              at::IntArrayRef place) {
  return self.copy_(DrawLike(self, false, {static_cast<Distribution::Kind>(kind), a, b}, place));
}

at::Tensor Dropout(const at::Tensor& input, double p, bool train, bool by_channel,
                   at::IntArrayRef place) {
  const Distribution factors = DropoutFactors(p);
  return !train || p == 0 ? input : input.mul(DrawLike(input, by_channel, factors, place));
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

std::vector<int64_t> RandomPlace(uint64_t seed, int64_t step, int64_t first_row, int64_t rows,
                                 const std::vector<int64_t>& site) {
  const RandomKey key = RandomStream(seed, step, site.at(0)).key();
  std::vector<int64_t> place = {static_cast<int64_t>(key.seed), static_cast<int64_t>(key.counter),
                                first_row, rows};
  std::copy(site.begin() + 1, site.end(), std::back_inserter(place));
  return place;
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
  library.def("watch(Tensor self) -> Tensor",
              [](const at::Tensor& self) { return self.detach().requires_grad_(); });
  library.def("grad(Tensor output, Tensor[] inputs) -> Tensor[]",
              [](const at::Tensor& output, at::TensorList inputs) {
                c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
                return torch::autograd::grad({output}, inputs.vec(), {}, /*retain_graph=*/true,
                                             /*create_graph=*/true);
              });
  library.def("gather_tiles(Tensor block, int group_size, bool by_rows) -> Tensor",
              [](const at::Tensor& block, int64_t, bool) { return block.clone(); });
  // Its node says which move it is, and Call makes it.
  library.def("move(Tensor[] inputs) -> Tensor[]");
}

}  // namespace lockstep
