#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// A JPEG or PNG file, whatever its name, as 3 × height × width bytes of RGB. Alpha is dropped, and
// a JPEG is turned as its EXIF orientation says. InvalidArgument says what is wrong with it.
absl::StatusOr<at::Tensor> DecodeImage(std::string_view bytes);

}  // namespace lockstep
