#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// Decodes the bytes of a JPEG or PNG file into 3 × height × width bytes of RGB. Alpha is dropped,
// and a JPEG is turned upright as its EXIF orientation says. InvalidArgument says what is wrong
// with the file.
absl::StatusOr<at::Tensor> DecodeImage(std::string_view bytes);

}  // namespace lockstep
