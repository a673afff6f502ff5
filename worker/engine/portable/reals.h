// What the portable kernels share. They compute in fp32 or fp64, so they widen a 16-bit operand and
// round their result once.
#pragma once

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include "worker/engine/kernels/parallel.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {

// LibTorch's own kernels run while this exists. They are exact on integers.
class StockScope {
  c10::impl::ExcludeDispatchKeyGuard guard_{kPortableKey};
};

// Returns `x` in the dtype in which a result of `dtype` is computed.
inline at::Tensor Widened(const at::Tensor& x, at::ScalarType dtype) {
  TORCH_CHECK(x.is_cpu() && !x.is_complex() && c10::isFloatingType(dtype),
              "portable arithmetic takes real floats on the CPU, and not ", x.options());
  return x.to(at::toOpMathType(dtype));
}

inline at::Tensor Widened(const at::Tensor& x) { return Widened(x, x.scalar_type()); }

// Calls `body` with a float or a double, whichever `wide` holds.
template <typename Body>
void WithRealOf(const at::Tensor& wide, Body body) {
  wide.scalar_type() == at::kFloat ? body(float{}) : body(double{});
}

}  // namespace lockstep
