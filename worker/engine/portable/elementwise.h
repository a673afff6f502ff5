// Applies a formula to each element of some tensors, with LibTorch's broadcasting and layouts.
#pragma once

#include <ATen/TensorIterator.h>
#include <c10/core/DefaultDtype.h>

#include <array>
#include <utility>

#include "worker/engine/kernels/vectorised.h"
#include "worker/engine/portable/reals.h"

namespace lockstep {

// Operand 0 is the result. The strides are in bytes.
template <typename Real, typename Formula, size_t... kInput>
void MapLine(Formula formula, char** data, const int64_t* strides, int64_t size,
             std::index_sequence<kInput...> /*inputs*/) {
  constexpr int64_t kBytes = sizeof(Real);
  const auto element = [=](size_t operand, int64_t i) {
    return reinterpret_cast<Real*>(data[operand] + i * strides[operand]);
  };
  if (strides[0] != kBytes || ((strides[kInput + 1] != kBytes) || ...)) {
    for (int64_t i = 0; i < size; ++i)
      *element(0, i) = static_cast<Real>(formula(*element(kInput + 1, i)...));
    return;
  }
  Vectorised([=, out = element(0, 0), in = std::array{element(kInput + 1, 0)...}] {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) out[i] = static_cast<Real>(formula(in[kInput][i]...));
  });
}

// `formula` takes floats or doubles. The result has `dtype`, or the default one if that is no
// float.
template <typename Formula, typename... Inputs>
at::Tensor MapElements(at::ScalarType dtype, Formula formula, const Inputs&... inputs) {
  if (!c10::isFloatingType(dtype)) dtype = c10::get_default_dtype_as_scalartype();
  at::TensorIteratorConfig config;
  config.add_owned_output(at::Tensor());
  (config.add_owned_const_input(Widened(inputs, dtype)), ...);
  at::TensorIterator iterator = config.build();
  WithRealOf(iterator.output(), [&]<typename Real>(Real) {
    // The strides within a line come first, and then those from line to line.
    const auto map_lines = [&](char** data, const int64_t* strides, int64_t size, int64_t lines) {
      std::array<char*, sizeof...(Inputs) + 1> starts;
      for (int64_t line = 0; line < lines; ++line) {
        for (size_t i = 0; i < starts.size(); ++i)
          starts[i] = data[i] + line * strides[starts.size() + i];
        MapLine<Real>(formula, starts.data(), strides, size, std::index_sequence_for<Inputs...>());
      }
    };
    iterator.for_each(at::TensorIterator::loop2d_t(map_lines), kElementsPerThread);
  });
  return iterator.output().to(dtype);
}

}  // namespace lockstep
