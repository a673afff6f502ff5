#include <ATen/ops/empty.h>
#include <png.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "worker/engine/data/codecs.h"

namespace lockstep {
namespace {

// ImageMagick stores EXIF in a text chunk, as three lines of heading and then hex digits.
std::string BytesOfRawProfile(std::string_view text) {
  const std::vector<std::string_view> lines = absl::StrSplit(text, absl::MaxSplits('\n', 3));
  std::string bytes;
  const bool is_valid = lines.size() == 4 &&
                        absl::HexStringToBytes(absl::StrReplaceAll(lines[3], {{"\n", ""}}), &bytes);
  return is_valid ? bytes : "";
}

// Uses libpng's full interface, because its simplified one applies gamma, and Pillow takes the
// stored values whatever gAMA, sRGB, iCCP, cHRM, sBIT, bKGD and tRNS say.
class PngDecoder {
 public:
  explicit PngDecoder(std::string_view bytes) : unread_(bytes) {}
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  absl::StatusOr<StoredImage> Decode() {
    try {
      ReadHeader();
      RETURN_IF_ERROR(ReadPixels());
      png_read_end(png_, info_);
    } catch (const CodecError& error) {
      // Whatever is wrong after the last row costs no pixel.
      if (!image_.pixels.defined()) return BadInput("it is a damaged PNG: ", error.what());
    }
    ReadTexts();
    return std::move(image_);
  }

 private:
  void ReadHeader() {
    constexpr size_t kMaxTextBytes = 8 << 20;
    png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, OnError, OnWarning);
    info_ = png_create_info_struct(png_);
    if (info_ == nullptr) throw std::bad_alloc();
    png_set_read_fn(png_, this, OnRead);
    png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_set_chunk_malloc_max(png_, std::max(unread_.size(), kMaxTextBytes));
    // Some encoders declare a smaller window than they use.
    png_set_option(png_, PNG_MAXIMUM_INFLATE_WINDOW, PNG_OPTION_ON);
    // OnChunk gets every ancillary chunk but tRNS and the texts that libpng must decompress.
    png_set_read_user_chunk_fn(png_, this, OnChunk);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                reinterpret_cast<png_const_bytep>("zTXt\0iTXt"), 2);
    png_read_info(png_, info_);
  }

  absl::Status ReadPixels() {
    const int64_t height = png_get_image_height(png_, info_);
    const int64_t width = png_get_image_width(png_, info_);
    RETURN_IF_ERROR(CheckPixelCount(height, width));
    // Pillow keeps the high byte of every 16-bit value, except in plain grey, which it clips.
    const bool clips = png_get_color_type(png_, info_) == PNG_COLOR_TYPE_GRAY &&
                       png_get_bit_depth(png_, info_) == 16;
    if (!clips) {
      png_set_expand(png_);
      png_set_strip_16(png_);
      png_set_strip_alpha(png_);
    }
    png_set_crc_action(png_, PNG_CRC_WARN_USE, PNG_CRC_WARN_USE);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const auto row_bytes = static_cast<int64_t>(png_get_rowbytes(png_, info_));
    at::Tensor pixels = at::empty({height, width, row_bytes / width}, at::kByte);
    for (int64_t row = 0; row < passes * height; ++row)
      png_read_row(png_, pixels.data_ptr<uint8_t>() + row % height * row_bytes, nullptr);
    if (clips) {
      const at::Tensor is_above = pixels.narrow(2, 0, 1).ne(0);
      image_.losses.is_clipped = is_above.any().item<bool>();
      pixels = pixels.narrow(2, 1, 1).masked_fill(is_above, 255);
    }
    image_.pixels = pixels;
    return absl::OkStatus();
  }

  void ReadTexts() {
    png_textp texts = nullptr;
    const int count = png_get_text(png_, info_, &texts, nullptr);
    for (const png_text& text : std::span(texts, count)) texts_[text.key] = text.text;
    if (image_.exif.empty()) image_.exif = texts_["exif"];
    if (image_.exif.empty()) image_.exif = BytesOfRawProfile(texts_["Raw profile type exif"]);
    image_.xmp = texts_["XML:com.adobe.xmp"];
  }

  // Returns 1 to go on, or -1 to stop reading.
  static int OnChunk(png_structp png, png_unknown_chunkp chunk) {
    PngDecoder& decoder = *static_cast<PngDecoder*>(png_get_user_chunk_ptr(png));
    StoredImage& image = decoder.image_;
    const std::string_view name(reinterpret_cast<const char*>(&chunk->name[0]), 4);
    const std::string_view data(reinterpret_cast<const char*>(chunk->data), chunk->size);
    if (name == "eXIf") image.exif = data;
    if (name == "tEXt") {
      const std::pair<std::string, std::string> text =
          absl::StrSplit(data, absl::MaxSplits('\0', 1));
      decoder.texts_[text.first] = text.second;
    }
    if (name != "fcTL" || !image.pixels.defined()) return 1;
    image.losses.is_animated = true;
    return -1;
  }

  static void OnRead(png_structp png, png_bytep destination, size_t size) {
    std::string_view& unread = static_cast<PngDecoder*>(png_get_io_ptr(png))->unread_;
    if (size > unread.size()) throw CodecError("it is truncated");
    std::memcpy(destination, unread.data(), size);
    unread.remove_prefix(size);
  }

  [[noreturn]] static void OnError(png_structp /*png*/, const char* message) {
    throw CodecError(message);
  }

  // Of libpng's warnings, only those about the pixels' checksums matter.
  static void OnWarning(png_structp png, const char* message) {
    if (absl::StartsWith(message, "IDAT") &&
        (absl::StrContains(message, "CRC") || absl::StrContains(message, "check"))) {
      static_cast<PngDecoder*>(png_get_error_ptr(png))->image_.losses.is_damaged = true;
    }
  }

  std::string_view unread_;
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  std::map<std::string, std::string> texts_;
  StoredImage image_;
};

}  // namespace

absl::StatusOr<StoredImage> DecodePng(std::string_view bytes) { return PngDecoder(bytes).Decode(); }

}  // namespace lockstep
