#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// The dense layout in which a value crosses a unit's border, on every mesh.
inline at::MemoryFormat LayoutAtBorder(const at::Tensor& value) {
  const bool has_channels_last = value.is_contiguous(at::MemoryFormat::ChannelsLast);
  return has_channels_last && !value.is_contiguous() ? at::MemoryFormat::ChannelsLast
                                                     : at::MemoryFormat::Contiguous;
}

}  // namespace lockstep
