#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// The memory format in which a value passes from one unit to the next. Kernels are chosen by
// strides, so the format must be the same whether or not a pipeline transfer lies between them.
inline at::MemoryFormat LayoutAtBoundary(const at::Tensor& value) {
  const bool has_channels_last = value.is_contiguous(at::MemoryFormat::ChannelsLast);
  return has_channels_last && !value.is_contiguous() ? at::MemoryFormat::ChannelsLast
                                                     : at::MemoryFormat::Contiguous;
}

}  // namespace lockstep
