// The forms of attention that no fused kernel of LibTorch covers.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>

namespace lockstep {

// Each tensor has the shape [..., heads, length, size].
struct Heads {
  at::Tensor query, key, value;
};

// What attention does to its scores that no fused kernel can do for us.
struct ScoreChanges {
  bool any() const { return dropout_p != 0 || softcap || sinks; }

  double dropout_p;
  std::optional<double> softcap;
  std::optional<at::Tensor> sinks;
};

// Causal attention within documents and a window, as a function of ranges of queries and keys.
struct Band {
  // The first key that the queries from `first` on may see.
  int64_t FirstKey(int64_t first) const {
    return window > 0 ? std::max<int64_t>(first - window + 1, 0) : 0;
  }

  // The mask of the queries [first, end), for the keys [FirstKey(first), end).
  at::Tensor Mask(int64_t first, int64_t end, const at::Tensor& like) const;

  at::Tensor documents;  // The number of each token's document, or undefined for one in each row.
  int64_t window = 0;    // 0 for none.
};

// Attention by one product for the scores and one for the values. `place` is that of its dropout.
at::Tensor BySeparateProducts(const Heads& in, const std::optional<at::Tensor>& mask,
                              std::optional<double> scale, const ScoreChanges& changes,
                              at::IntArrayRef place);

// Attention for kAttentionBlock queries at a time, with no dropout. The backward computes each
// block again, so the memory is linear in the length. The heads must have 4 dims, and not be
// shared.
at::Tensor InBlocks(const Heads& in, const Band& band, std::optional<double> scale,
                    const ScoreChanges& changes);

}  // namespace lockstep
