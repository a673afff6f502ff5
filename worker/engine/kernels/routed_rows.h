#pragma once

// Takes tokens to their experts and back. Each choice of each token has a *routed row*. Those rows
// are sorted by expert, and an expert's by token. Like the operators of fused.h, the two functions
// are differentiable, and run the kernels of rows.h in fp32 and bf16.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace lockstep {

struct Routes {
  // `choices` is [tokens, choices], and holds numbers of experts. The host waits for the device.
  Routes(const at::Tensor& choices, int64_t experts);

  // The number of routed rows of each expert.
  std::vector<int64_t> loads;
  // The token of each routed row.
  at::Tensor tokens;
  // Both are [tokens, choices], and list a token's choices in the order of the experts' numbers:
  // the routed row of each, and its column in `choices`.
  at::Tensor places, columns;
};

// Returns the routed rows of `x`, which has a row for each token.
at::Tensor SpreadRows(const at::Tensor& x, const Routes& routes);

// Returns each token's weighted sum of its routed rows, in their dtype. `weights` has the layout of
// the choices. The terms are added in fp32 or wider, in the order of the experts' numbers.
at::Tensor CombineRows(const at::Tensor& routed, const at::Tensor& weights, const Routes& routes);

}  // namespace lockstep
