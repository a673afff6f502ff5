#include "worker/engine/data/decode.h"

#include <ATen/ops/empty.h>
#include <libexif/exif-data.h>
#include <png.h>
#include <turbojpeg.h>

#include <memory>

#include "absl/strings/match.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::StatusOr<at::Tensor> NewPixels(int64_t height, int64_t width, int64_t channels) {
  constexpr int64_t kMaxPixels = 1 << 27;
  if (height * width > kMaxPixels)
    return BadInput("it has ", width, " × ", height, " pixels; the limit is ", kMaxPixels);
  return at::empty({height, width, channels}, at::kByte);
}

absl::StatusOr<at::Tensor> DecodePng(std::string_view bytes) {
  png_image image = {};
  image.version = PNG_IMAGE_VERSION;
  const std::unique_ptr<png_image, decltype(&png_image_free)> owner(&image, png_image_free);
  const auto damaged = [&] { return BadInput("it is a damaged PNG: ", &image.message[0]); };
  if (png_image_begin_read_from_memory(&image, bytes.data(), bytes.size()) == 0) return damaged();
  image.format = PNG_FORMAT_RGBA;
  image.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  ASSIGN_OR_RETURN(const at::Tensor pixels, NewPixels(image.height, image.width, 4));
  if (png_image_finish_read(&image, nullptr, pixels.data_ptr(), 0, nullptr) == 0) return damaged();
  return pixels.narrow(2, 0, 3);
}

at::Tensor Upright(at::Tensor pixels, const unsigned char* bytes, size_t size) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(
      exif_data_new_from_data(bytes, static_cast<unsigned>(size)), exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return pixels;
  const int turn = exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
  if (turn >= 5 && turn <= 8) pixels = pixels.transpose(0, 1);
  if (turn == 2 || turn == 3 || turn == 6 || turn == 7) pixels = pixels.flip(1);
  if (turn == 3 || turn == 4 || turn == 7 || turn == 8) pixels = pixels.flip(0);
  return pixels;
}

absl::StatusOr<at::Tensor> DecodeJpeg(std::string_view text) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
  const std::unique_ptr<void, decltype(&tj3Destroy)> decoder(tj3Init(TJINIT_DECOMPRESS),
                                                             tj3Destroy);
  // Files from cameras and editors cause many harmless warnings. Only the warnings that mean lost
  // pixels count as errors.
  const auto check = [&](int result) {
    const std::string_view message = tj3GetErrorStr(decoder.get());
    const bool loses_pixels =
        absl::StartsWith(message, "Premature") ||
        (absl::StartsWith(message, "Corrupt") && !absl::StrContains(message, "extraneous"));
    if (result == 0 || (tj3GetErrorCode(decoder.get()) == TJERR_WARNING && !loses_pixels))
      return absl::OkStatus();
    return BadInput("it is a damaged JPEG: ", message);
  };
  tj3Set(decoder.get(), TJPARAM_SCANLIMIT, 500);
  RETURN_IF_ERROR(check(tj3DecompressHeader(decoder.get(), bytes, text.size())));
  const int space = tj3Get(decoder.get(), TJPARAM_COLORSPACE);
  const bool is_cmyk = space == TJCS_CMYK || space == TJCS_YCCK;
  const int height = tj3Get(decoder.get(), TJPARAM_JPEGHEIGHT);
  if (height < 1) return BadInput("it is a JPEG with no image");
  ASSIGN_OR_RETURN(at::Tensor pixels,
                   NewPixels(height, tj3Get(decoder.get(), TJPARAM_JPEGWIDTH), is_cmyk ? 4 : 3));
  RETURN_IF_ERROR(
      check(tj3Decompress8(decoder.get(), bytes, text.size(), pixels.data_ptr<uint8_t>(), 0,
                           is_cmyk ? TJPF_CMYK : TJPF_RGB)));
  // A JPEG stores its CMYK channels inverted.
  if (is_cmyk)
    pixels = pixels.narrow(2, 0, 3).div(255).mul(pixels.narrow(2, 3, 1)).round().to(at::kByte);
  return Upright(pixels, bytes, text.size());
}

}  // namespace

absl::StatusOr<at::Tensor> DecodeImage(std::string_view bytes) {
  const bool is_png = bytes.starts_with("\x89PNG");
  if (!is_png && !bytes.starts_with("\xFF\xD8")) return BadInput("it is neither a JPEG nor a PNG");
  ASSIGN_OR_RETURN(const at::Tensor pixels, is_png ? DecodePng(bytes) : DecodeJpeg(bytes));
  return pixels.permute({2, 0, 1});
}

}  // namespace lockstep
