// Our attention operators in the dispatcher.
//
// The rows of a micro-batch, laid end to end, divide into documents. A document begins with each
// row, after left padding, and at each 0 of `position_ids`. Right padding belongs to the document
// before it.
//
// - lockstep::positions returns `position_ids`, or without them 0, 1, ... for all rows alike.
// - lockstep::causal_mask returns the `attn_mask` and the `borders` that make attention causal,
//   and keep it within a window, within documents and on the unmasked tokens. Both are None if
//   causal attention does all that. It leaves the window of a sample longer than kAttentionBlock to
//   the attention. Its argument `documents` comes from CountDocuments.
// - lockstep::attention is like aten::scaled_dot_product_attention, but a mask overrides
//   `is_causal`. `borders` lists the start of each document, and then the end of the last. Given
//   those, attention is causal within each document, and the mask only says which queries give
//   zeros. A `softcap` c turns each score s into c tanh(s / c). `sinks` has a score for each head,
//   which joins the softmax and has no value. With those, and with dropout so that our random
//   numbers reach the weights, it runs as separate products, unless the arithmetic is portable.
//   Causal attention with a `window` lets each query see that many keys.
#pragma once

#include <ATen/core/Tensor.h>

#include "worker/engine/ops/node.h"

namespace lockstep {

// Causal attention that no fused kernel covers takes this many queries at a time.
inline constexpr int64_t kAttentionBlock = 256;

// Whether a node of lockstep::attention keeps its length × length scores for the backward,
// under vendor arithmetic.
bool KeepsScores(const Node& attention, int64_t length);

// Counts the documents of a micro-batch whose inputs are in the host's memory. The first two may be
// undefined. Returns 0 if the documents' lengths cannot stand for the mask, because the mask has
// holes or a target is predicted from right padding.
int64_t CountDocuments(const at::Tensor& attention_mask, const at::Tensor& position_ids,
                       const at::Tensor& labels);

}  // namespace lockstep
