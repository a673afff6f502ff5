#include "worker/engine/data/decode.h"

#include "common/status.h"
#include "worker/engine/data/codecs.h"
#include "worker/engine/data/orientation.h"

namespace lockstep {
namespace {

absl::StatusOr<StoredImage> DecodeByContent(std::string_view bytes) {
  if (bytes.empty()) return BadInput("it is empty");
  if (bytes.starts_with("\xFF\xD8")) return DecodeJpeg(bytes);
  if (bytes.starts_with("\x89PNG")) return DecodePng(bytes);
  if (bytes.starts_with("RIFF") && bytes.find("WEBP", 8) == 8) return DecodeWebp(bytes);
  return BadInput("its content is not JPEG, PNG or WebP");
}

}  // namespace

absl::Status CheckPixelCount(int64_t height, int64_t width) {
  constexpr int64_t kMaxPixels = 1 << 27;
  if (height * width <= kMaxPixels) return absl::OkStatus();
  return BadInput("it has ", width, " × ", height, " pixels; the limit is ", kMaxPixels);
}

absl::StatusOr<DecodedImage> DecodeImage(std::string_view bytes) {
  ASSIGN_OR_RETURN(const StoredImage stored, DecodeByContent(bytes));
  const at::Tensor upright = Upright(stored.pixels, stored.exif, stored.xmp);
  return DecodedImage{upright.expand({-1, -1, 3}).permute({2, 0, 1}), stored.losses};
}

}  // namespace lockstep
