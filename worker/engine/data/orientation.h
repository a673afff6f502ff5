#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace lockstep {

// Flips and rotates pixels of height × width × channels as their file's orientation says. As in
// Pillow's `exif_transpose`, the orientation is that of `exif`, or else that of `xmp`. Either may
// be empty or damaged.
at::Tensor Upright(at::Tensor pixels, std::string_view exif, std::string_view xmp);

}  // namespace lockstep
