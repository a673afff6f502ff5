// Our attention operators in the dispatcher. A tile's rows, laid end to end, divide into documents:
// one begins with each row, after left padding, and at each 0 of `position_ids`. Right padding
// belongs to the document before it.
//
//   lockstep::positions     `position_ids`, or without them 0, 1, ... for all rows alike.
//   lockstep::causal_mask   The `attn_mask` and the `borders` of causal attention within a window,
//                           within documents and over the unmasked tokens. `documents` is from
//                           CountDocuments. Both are None if causality says it all.
//   lockstep::attention     As aten::scaled_dot_product_attention, but a mask overrides
//                           `is_causal`. With `borders`, the start of each document and then their
//                           end, it is causal within each, and the mask only says which queries
//                           give zeros. With dropout it is decomposed, to reach the weights.
#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// From a tile's inputs in the host's memory; the first two may be undefined. It is 0 where lengths
// cannot stand for the mask: it has holes, or a target is predicted from right padding.
int64_t CountDocuments(const at::Tensor& attention_mask, const at::Tensor& position_ids,
                       const at::Tensor& labels);

}  // namespace lockstep
