#pragma once

// What the fused operators share to run the kernels of rows.h on tensors.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/engine/kernels/parallel.h"
#include "worker/engine/kernels/registry.h"

namespace lockstep {

// Runs `kernel` on the device of `like`, whose last dim gives the width of a row.
inline void RunRows(const at::Tensor& like, int64_t rows, const RowKernel& kernel) {
  if (const GpuKernels* gpu = GpuKernelsOf(like.device().type()))
    return gpu->RunRows(kernel, rows, like.size(-1));
  TORCH_CHECK(like.is_cpu(), "this build has no kernels for ", like.device());
  InParallel(rows, like.numel() / rows,
             [&](int64_t begin, int64_t end) { RunRowsOnCpu(kernel, begin, end); });
}

template <typename Real = float>
Real* Data(const at::Tensor& tensor) {
  return static_cast<Real*>(tensor.data_ptr());
}

inline int64_t RowsOf(const at::Tensor& tensor) { return tensor.numel() / tensor.size(-1); }

inline bool HasKernel(const at::Tensor& tensor, bool takes_bf16) {
  return !tensor.is_meta() && tensor.dim() > 0 && tensor.numel() > 0 &&
         (tensor.scalar_type() == at::kFloat ||
          (takes_bf16 && tensor.scalar_type() == at::kBFloat16));
}

template <typename Body>
void WithTypeOf(const at::Tensor& tensor, Body body) {
  tensor.scalar_type() == at::kFloat ? body(float{}) : body(Bf16{});
}

inline torch::autograd::variable_list SavedIn(torch::autograd::AutogradContext* context) {
  TORCH_CHECK(!at::GradMode::is_enabled(), "a fused operator has no second derivative");
  return context->get_saved_variables();
}

}  // namespace lockstep
