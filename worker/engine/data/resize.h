#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace lockstep {

enum class ResizeFilter : uint8_t { kBilinear, kBicubic };

// Resizes an image of channels × height × width to `size`, with antialiasing. It follows PyTorch's
// `interpolate`, but gives the same bits on every processor. The image holds bytes or fp32.
at::Tensor ResizeImage(const at::Tensor& image, std::array<int64_t, 2> size, ResizeFilter filter);

}  // namespace lockstep
