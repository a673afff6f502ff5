// The decoders of each image format, among which DecodeImage chooses.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/engine/data/decode.h"

namespace lockstep {

// An image as its file stores it, before it is turned upright.
struct StoredImage {
  at::Tensor pixels;  // Height × width × 3 bytes of RGB, or height × width × 1 of grey.
  std::string exif;
  std::string xmp;
  ImageLosses losses;
};

// The error handlers of libjpeg and libpng must not return, so ours throw this. It never leaves a
// decoder.
class CodecError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Returns InvalidArgument for an image that is too large to decode.
absl::Status CheckPixelCount(int64_t height, int64_t width);

absl::StatusOr<StoredImage> DecodeJpeg(std::string_view bytes);
absl::StatusOr<StoredImage> DecodePng(std::string_view bytes);
absl::StatusOr<StoredImage> DecodeWebp(std::string_view bytes);

}  // namespace lockstep
