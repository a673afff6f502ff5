// Our attention as a differentiable function of tensors; see loops/attention.h for its arithmetic.
// What it keeps for the backward is linear in the length, apart from a mask that it is given. It
// has no second derivative.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// ops/attention.h says what most of these mean. Each tensor may be undefined.
struct AttentionSettings {
  double scale = 1;
  bool is_causal = false;
  int64_t window = 0;
  double softcap = 0;
  // Bools or floats that broadcast to [samples, heads, queries, keys]. It gets no gradient.
  at::Tensor mask = {};
  at::Tensor borders = {};
  // [samples, heads, queries, 1], with the index in the random tensor of each query's first factor.
  at::Tensor dropout_indices = {};
  RandomKey dropout_key = {};
  Distribution dropout_factors = {};
};

// The tensors have one dtype and the shape [samples, heads, tokens, size]. Keys and values may have
// fewer heads than the queries, by a whole factor.
at::Tensor PortableAttention(const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, const std::optional<at::Tensor>& sinks,
                             const AttentionSettings& settings);

}  // namespace lockstep
