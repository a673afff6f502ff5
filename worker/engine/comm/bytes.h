#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// Views a dense tensor as a 1-D tensor of bytes, in the order in which they lie in memory.
// Transfers that do no arithmetic use this view, because NCCL lacks some dtypes, such as int16.
inline at::Tensor BytesOf(const at::Tensor& values) {
  TORCH_CHECK(values.is_non_overlapping_and_dense(), "a transfer needs a dense tensor");
  return values.detach().as_strided({values.numel()}, {1}).view(at::kByte);
}

}  // namespace lockstep
