#include "worker/engine/ops/attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <cmath>

#include "worker/engine/mesh/random.h"
#include "worker/engine/ops/operators.h"
#include "worker/engine/ops/unfused_attention.h"
#include "worker/engine/ops/values.h"
#include "worker/engine/portable/attention.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Marks the tokens of `like` at which a document begins.
// `is_real` and `positions` may be undefined.
Tensor Beginnings(const Tensor& like, const Tensor& is_real, const Tensor& positions) {
  Tensor begins = positions.defined() ? positions.eq(0)
                                      : at::zeros(like.sizes(), like.options().dtype(at::kBool));
  if (is_real.defined()) {
    begins.slice(1, 1).logical_or_(is_real.slice(1, 0, -1).logical_not());
    begins.logical_and_(is_real);
  }
  begins.select(1, 0).fill_(true);
  return begins;
}

Tensor Causal(int64_t queries, int64_t keys, const Tensor& like) {
  return at::ones({queries, keys}, like.options().dtype(at::kBool)).tril();
}

// `documents` is [rows, length], with a number for each token's document.
Tensor SameDocument(const Tensor& documents) {
  return documents.unsqueeze(2).eq(documents.unsqueeze(1)).unsqueeze(1);
}

std::tuple<OptionalTensor, OptionalTensor> CausalMask(const Tensor& input_ids,
                                                      const OptionalTensor& attention_mask,
                                                      const OptionalTensor& position_ids,
                                                      int64_t window, int64_t documents) {
  const int64_t length = input_ids.size(1);
  const bool is_windowed = window > 0 && window < length;
  const bool masks_window = is_windowed && length <= kAttentionBlock;
  if (!masks_window && documents == input_ids.size(0)) return {};
  const Tensor is_real = attention_mask ? attention_mask->ne(0) : Tensor();
  if (!masks_window && documents > 0) {
    const Tensor borders = Beginnings(input_ids, is_real, position_ids.value_or(Tensor()))
                               .view(-1)
                               .nonzero_static(documents + 1, input_ids.numel());
    return {attention_mask ? OptionalTensor(is_real.view({-1, 1, length, 1})) : std::nullopt,
            borders.view(-1).to(at::kInt)};
  }
  Tensor mask = Causal(length, length, input_ids).view({1, 1, length, length});
  if (is_windowed) mask = mask.triu(1 - window);
  if (position_ids)
    mask = mask.logical_and(SameDocument(
        (attention_mask ? position_ids->eq(0).logical_and(is_real) : position_ids->eq(0))
            .cumsum(1)));
  return {attention_mask ? mask.logical_and(is_real.view({-1, 1, 1, length})) : mask, std::nullopt};
}

// Whether one of CUDA's flash kernels takes the heads as they are, even if queries share keys.
bool FitFlash(const Heads& in, bool is_causal) {
  return in.query.is_cuda() && in.query.dim() == 4 && in.query.size(3) % 8 == 0 &&
         at::_fused_sdp_choice(in.query, in.key, in.value, std::nullopt, 0, is_causal, std::nullopt,
                               /*enable_gqa=*/true) ==
             static_cast<int64_t>(at::SDPBackend::flash_attention);
}

// Turns [rows, heads, length, size] into [rows × length, heads, size].
Tensor Tokens(const Tensor& heads) { return heads.transpose(1, 2).flatten(0, 1); }

// Only a GPU takes a window, which is 0 for none.
Tensor WithinDocuments(const Heads& in, const Tensor& borders, int64_t window,
                       std::optional<double> scale) {
  const int64_t length = in.query.size(2);
  Tensor tokens;
  if (in.query.is_cuda()) {
    tokens = std::get<0>(at::_flash_attention_forward(
        Tokens(in.query), Tokens(in.key), Tokens(in.value), borders, borders, length, length,
        /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, scale,
        /*window_size_left=*/window > 0 ? std::optional(window - 1) : std::nullopt));
  } else {
    const Tensor lengths = borders.diff().to(at::kLong);
    const auto split = [&](const Tensor& heads) {
      return Tokens(heads).split_with_sizes(
          {lengths.const_data_ptr<int64_t>(), static_cast<size_t>(lengths.numel())});
    };
    const auto as_row = [](const Tensor& document) {
      return document.transpose(0, 1).unsqueeze(0);
    };
    const std::vector<Tensor> keys = split(in.key);
    const std::vector<Tensor> values = split(in.value);
    std::vector<Tensor> documents = split(in.query);
    for (size_t i = 0; i < documents.size(); ++i)
      documents[i] = Tokens(at::scaled_dot_product_attention(
          as_row(documents[i]), as_row(keys[i]), as_row(values[i]), std::nullopt, 0,
          /*is_causal=*/true, scale, /*enable_gqa=*/true));
    tokens = at::cat(documents);
  }
  return tokens.unflatten(0, {-1, length}).transpose(1, 2);
}

// Numbers each token of `query` by its document.
Tensor DocumentsOf(const Tensor& query, const Tensor& borders) {
  const Tensor tokens = at::arange(query.size(0) * query.size(2), borders.options());
  return at::bucketize(tokens, borders, /*out_int32=*/true, /*right=*/true)
      .view({query.size(0), -1});
}

// Our kernel gives a mask no gradient, and broadcasts keys and values only over heads.
bool FitOwnKernel(const Heads& in, const OptionalTensor& mask) {
  return in.query.dim() == 4 && in.key.dim() == 4 && in.value.dim() == 4 && in.key.numel() > 0 &&
         in.key.sizes().slice(0, 2) == in.value.sizes().slice(0, 2) &&
         in.key.size(0) == in.query.size(0) && in.query.size(1) % in.key.size(1) == 0 &&
         !(mask && mask->requires_grad());
}

Tensor ByOwnKernel(const Heads& in, AttentionSettings settings, const ScoreChanges& changes,
                   at::IntArrayRef place) {
  settings.softcap = changes.softcap.value_or(0);
  if (changes.dropout_p != 0) {
    const RandomRows rows =
        RandomRowsAt({in.query.size(0), in.query.size(1), in.query.size(2), in.key.size(2)}, place);
    settings.dropout_key = rows.key;
    settings.dropout_indices = rows.indices;
    settings.dropout_factors = DropoutFactors(changes.dropout_p);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return PortableAttention(in.query, in.key, in.value, changes.sinks, settings);
}

Tensor Attention(const Tensor& query, const Tensor& key, const Tensor& value, OptionalTensor mask,
                 double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa,
                 bool train, at::IntArrayRef place, const OptionalTensor& borders,
                 std::optional<double> softcap, const OptionalTensor& sinks, int64_t window) {
  const ScoreChanges changes = {train ? dropout_p : 0, softcap, sinks};
  const bool is_portable = PortableScope::IsOn();
  const bool is_unfused = changes.any() || is_portable;
  const OptionalTensor is_real = borders ? std::exchange(mask, std::nullopt) : std::nullopt;
  is_causal = is_causal && !mask;
  Heads in = {query, key, value};
  const at::DeviceType device = query.device().type();
  if ((query.is_cuda() || is_portable) && at::autocast::is_autocast_enabled(device)) {
    for (Tensor* heads : {&in.query, &in.key, &in.value})
      *heads = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), *heads, device);
  }
  const bool is_flash = !is_unfused && !mask && FitFlash(in, is_causal);
  const int64_t length = query.size(-2);
  if (!is_causal || window >= length) window = 0;
  if (is_portable && FitOwnKernel(in, mask)) {
    const Tensor result =
        ByOwnKernel(in,
                    {.scale = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))),
                     .is_causal = is_causal,
                     .window = window,
                     .mask = mask.value_or(Tensor()),
                     .borders = borders.value_or(Tensor())},
                    changes, place);
    return is_real ? result.where(*is_real, 0) : result;
  }
  const bool is_fused = is_flash || (!is_unfused && window == 0 && query.is_cpu());
  if (enable_gqa && !is_fused && key.size(-3) != query.size(-3)) {
    // Of CUDA's other kernels only the unfused one, whose memory is quadratic, takes shared heads.
    for (Tensor* heads : {&in.key, &in.value})
      *heads = heads->repeat_interleave(query.size(-3) / heads->size(-3), -3);
  }

  Tensor result;
  if (is_flash && window > 0 && !borders) {
    const Tensor rows =
        at::arange(0, query.size(0) * length + 1, length, query.options().dtype(at::kInt));
    result = WithinDocuments(in, rows, window, scale);
  } else if (borders && is_fused) {
    result = WithinDocuments(in, *borders, window, scale);
  } else {
    const Band band = {borders ? DocumentsOf(query, *borders) : Tensor(), window};
    const bool needs_mask = is_causal && (borders || is_unfused || window > 0);
    if (needs_mask && !is_portable && changes.dropout_p == 0 && length > kAttentionBlock &&
        query.dim() == 4 && key.size(2) == length) {
      result = InBlocks(in, band, scale, changes);
      return is_real ? result.where(*is_real, 0) : result;
    }
    if (needs_mask)
      mask =
          borders || window > 0 ? band.Mask(0, length, query) : Causal(length, key.size(-2), query);
    result = is_unfused ? BySeparateProducts(in, mask, scale, changes, place)
                        : at::scaled_dot_product_attention(in.query, in.key, in.value, mask, 0,
                                                           is_causal && !mask, scale,
                                                           enable_gqa && is_fused);
  }
  return is_real ? result.where(*is_real, 0) : result;
}

}  // namespace

bool KeepsScores(const Node& attention, int64_t length) {
  const bool is_unfused = !ArgumentNamed(attention, "softcap").constant.isNone() ||
                          ArgumentNamed(attention, "sinks").kind == Argument::kValue;
  const bool is_in_blocks =
      ArgumentNamed(attention, "is_causal").constant == true && length > kAttentionBlock;
  return DrawsInTraining(attention) || (is_unfused && !is_in_blocks);
}

int64_t CountDocuments(const Tensor& attention_mask, const Tensor& position_ids,
                       const Tensor& labels) {
  if (!attention_mask.defined() && !position_ids.defined()) return labels.size(0);
  const Tensor is_real = attention_mask.defined() ? attention_mask.ne(0) : Tensor();
  if (is_real.defined()) {
    // `trails` marks all padding but the left padding, which ends at the row's first real token.
    const Tensor so_far = is_real.cumsum(1);
    const Tensor trails = so_far.gt(0)
                              .logical_or(so_far.slice(1, -1).eq(0))
                              .logical_and(is_real.logical_not())
                              .slice(1, 0, -1);
    const Tensor is_needed = is_real.logical_or(labels.ne(kIgnoredLabel)).slice(1, 1);
    if (trails.logical_and(is_needed).any().item<bool>()) return 0;
  }
  return Beginnings(labels, is_real, position_ids).sum().item<int64_t>();
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("positions(Tensor input_ids, Tensor? position_ids) -> Tensor",
              [](const Tensor& input_ids, const OptionalTensor& position_ids) {
                return position_ids ? position_ids->clone()
                                    : at::arange(input_ids.size(1), input_ids.options());
              });
  library.def(
      "causal_mask(Tensor input_ids, Tensor? attention_mask, Tensor? position_ids, int window, "
      "int documents) -> (Tensor?, Tensor?)",
      CausalMask);
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
      "bool is_causal, float? scale, bool enable_gqa, bool train, int[] place, "
      "Tensor? borders=None, float? softcap=None, Tensor? sinks=None, int window=0) -> Tensor",
      Attention);
}

}  // namespace lockstep
