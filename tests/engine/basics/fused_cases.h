// Inputs for each fused operator.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace lockstep {

using Tensors = std::vector<at::Tensor>;

// New fp32 values at each call.
at::Tensor Normal(at::IntArrayRef shape, double deviation = 1);

struct Case {
  std::string name;
  bool takes_bf16;
  Tensors inputs;
  std::function<at::Tensor(const Tensors&)> run;
};

std::vector<Case> Cases(int64_t width);

// The gradient of each input, and then the result. The inputs have the precision of `rounded`.
Tensors Outcome(const Case& of, at::ScalarType rounded, const at::TensorOptions& options);

}  // namespace lockstep
