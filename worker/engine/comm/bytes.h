#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// Views a tensor's memory as a vector of bytes, in the order of that memory. A transfer that only
// moves values uses this view, as NCCL lacks some dtypes, such as int16.
inline at::Tensor BytesOf(const at::Tensor& values) {
  TORCH_CHECK(values.is_non_overlapping_and_dense(), "a transfer needs a dense tensor");
  return values.detach().as_strided({values.numel()}, {1}).view(at::kByte);
}

}  // namespace lockstep
