// Test inputs for each fused operator, which the tests of the CPU and of the GPU kernels share.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <functional>
#include <string>
#include <vector>

#include "worker/engine/kernels/fused.h"
#include "worker/engine/kernels/kernels.h"
#include "worker/engine/kernels/routed_rows.h"

namespace lockstep {

using Tensors = std::vector<at::Tensor>;

// Returns normal fp32 values, which differ from call to call.
inline at::Tensor Normal(at::IntArrayRef shape, double deviation = 1) {
  static uint64_t draws = 0;
  at::Tensor values = at::empty(shape, at::kFloat);
  FillRandom(values, 0, {7, ++draws}, {Distribution::kNormal, 0, deviation});
  return values;
}

struct OperatorCase {
  std::string name;
  bool takes_bf16;
  Tensors inputs;
  std::function<at::Tensor(const Tensors&)> run;
};

// Returns cases for every fused operator, with rows of `width` elements.
inline std::vector<OperatorCase> FusedCases(int64_t width) {
  const at::Tensor picks = Normal({37}, 1e4).abs().to(at::kLong).remainder(width);
  // The tables have `tokens` rows: the positions of one sample, or of both.
  const auto rotate = [width](int64_t tokens) {
    const at::Tensor angles = Normal({tokens, width}, 3);
    return [cosines = at::cat({angles.cos(), angles.cos()}, 1),
            sines = angles.sin()](const Tensors& x) {
      const auto options = x[0].options().dtype(at::toOpMathType(x[0].scalar_type()));
      return Rotate(x[0].transpose(1, 2), cosines.to(options), sines.to(options));
    };
  };
  const auto total_and_pick = [=](const Tensors& x) {
    const auto [totals, picked] = LogSumExpAndPick(x[0], picks.to(x[0].device()), false);
    return at::cat({totals, picked});
  };
  const auto losses = [=](const Tensors& x) {
    const auto [totals, picked] = LogSumExpAndPick(x[0], picks.to(x[0].device()), true);
    return totals.sub(picked);
  };
  const auto route = [](const Tensors& x) {
    const at::Tensor choices = at::arange(x[1].numel(), at::kLong).square().remainder(7);
    const Routes routes(choices.view(x[1].sizes()).to(x[0].device()), 7);
    return CombineRows(SpreadRows(x[0], routes).flip(0), x[1], routes);
  };
  return {{"norm",
           false,
           {Normal({37, 1, width}), Normal({width})},
           [](const Tensors& x) { return RmsNorm(x[0], x[1], 0.01); }},
          {"rotation", true, {Normal({2, 5, 3, 2 * width})}, rotate(5)},
          {"rotation by sample", true, {Normal({2, 5, 3, 2 * width})}, rotate(10)},
          {"swiglu",
           true,
           {Normal({37, width}, 40), Normal({width, 37}).t()},
           [](const Tensors& x) { return SwiGlu(x[0], x[1]); }},
          {"swiglu of halves",
           true,
           {Normal({37, 2 * width}, 40)},
           [](const Tensors& x) { return SwiGluOfHalves(x[0]); }},
          {"routing of 2", true, {Normal({19, width}), Normal({19, 2})}, route},
          {"routing of 3", true, {Normal({19, width}), Normal({19, 3})}, route},
          {"logits", true, {Normal({37, width}, 30)}, total_and_pick},
          {"losses", true, {Normal({37, width}).add(1000)}, losses}};
}

// Runs a case forward and backward on the dtype and device of `options`, after rounding its inputs
// to `rounded`. Returns the gradient of each input, and then the result.
inline Tensors Outcome(const OperatorCase& of, at::ScalarType rounded,
                       const at::TensorOptions& options) {
  Tensors inputs;
  for (const at::Tensor& input : of.inputs)
    inputs.push_back(input.to(rounded).to(options).detach().requires_grad_());
  const at::Tensor result = of.run(inputs);
  const at::Tensor seed = at::empty(result.sizes(), at::kFloat);
  FillRandom(seed, 0, {}, {Distribution::kNormal, 0, 1});
  result.backward(seed.to(rounded).to(result.options()));
  Tensors all;
  for (const at::Tensor& input : inputs) all.push_back(input.grad());
  all.push_back(result.detach());
  return all;
}

}  // namespace lockstep
