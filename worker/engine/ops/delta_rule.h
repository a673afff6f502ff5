// lockstep::gated_delta_rule is the linear attention of Yang et al., "Gated delta networks" (2024).
//
// `query` and `key` have the shape [rows, length, heads, key size], `value` [rows, length, heads,
// value size], and `decay` and `beta` [rows, length, heads]. Each head has a state S of key size ×
// value size, which starts at 0. Each token in turn does this:
//
//   S = exp(decay) S,   S += beta key (value - Sᵀ key)ᵀ,   result = Sᵀ query
//
// It computes in fp32 or wider, also under autocast, and the result has the dtype of `value`.
#pragma once

#include <cstdint>

namespace lockstep {

// The backward keeps only the arguments, and the state at the start of each segment of this many
// tokens. It computes one segment again at a time.
inline constexpr int64_t kDeltaSegmentTokens = 512;

// Within a segment, matrix products take this many tokens at once.
inline constexpr int64_t kDeltaChunkTokens = 64;

}  // namespace lockstep
