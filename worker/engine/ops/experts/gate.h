#pragma once

// What an expert computes between its two linear maps.

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace lockstep {

// The result is activation(gate) × (up + offset), or activation(x) for an expert with no gate.
struct Gate {
  // `x` is [rows, features].
  at::Tensor operator()(const at::Tensor& x) const;

  // Where gate and up lie in the first map's features: "halves", "pairs", or "none" for no gate.
  std::string layout;
  // "silu", which is x sigmoid(slope × x), "gelu", "gelu_tanh", "relu" or "relu2".
  std::string activation;
  double slope = 1;
  // Clamps up to ±limit, and the gate to at most that: before its activation, or after it.
  std::optional<double> limit;
  bool limits_activation = false;
  double offset = 0;
};

}  // namespace lockstep
