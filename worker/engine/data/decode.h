#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// The ways in which an image's pixels may be less than its file was meant to show. Pillow gives the
// same pixels, without a word.
struct ImageLosses {
  // The compressed data has errors, and the decoder has guessed or skipped some of it.
  bool is_damaged = false;
  // The file has 16-bit grey values above 255, and all of them have become white.
  bool is_clipped = false;
  // The file has more frames than the first.
  bool is_animated = false;
};

struct DecodedImage {
  at::Tensor pixels;  // 3 × height × width bytes of RGB.
  ImageLosses losses;
};

// Decodes the bytes of a JPEG, PNG or WebP file into the pixels that Pillow gives for
// `ImageOps.exif_transpose(Image.open(file)).convert("RGB")`. InvalidArgument says what is wrong
// with the file.
absl::StatusOr<DecodedImage> DecodeImage(std::string_view bytes);

}  // namespace lockstep
