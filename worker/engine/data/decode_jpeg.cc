#include <ATen/ops/empty.h>

#include <array>
#include <cstdio>

// This header needs <cstdio> before it.
#include <jpeglib.h>
// This header numbers its messages by the version that jpeglib.h defines.
#include <jerror.h>

#include "absl/strings/strip.h"
#include "common/status.h"
#include "worker/engine/data/codecs.h"

namespace lockstep {
namespace {

// Uses libjpeg's own interface, because TurboJPEG reports only the first warning of a file. A
// harmless one would then hide that the file is truncated.
class JpegDecoder {
 public:
  JpegDecoder() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = OnError;
    errors_.emit_message = OnMessage;
    progress_.progress_monitor = OnProgress;
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  absl::StatusOr<StoredImage> Decode(std::string_view bytes) {
    try {
      RETURN_IF_ERROR(Read(bytes));
    } catch (const CodecError& error) {
      if (!has_ended_) return BadInput("it is a damaged JPEG: ", error.what());
      lacks_data_ = true;
    }
    if (lacks_data_) return BadInput("it is a truncated JPEG");
    return std::move(image_);
  }

 private:
  absl::Status Read(std::string_view bytes) {
    jpeg_create_decompress(&jpeg_);
    jpeg_.progress = &progress_;
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&jpeg_, /*require_image=*/TRUE);
    ReadMetadata();
    const int channels = jpeg_.num_components;
    if (jpeg_.data_precision != 8 || (channels != 1 && channels != 3 && channels != 4)) {
      return BadInput("it is a JPEG with ", channels, " channels of ", jpeg_.data_precision,
                      " bits, not 1, 3 or 4 channels of 8 bits");
    }
    RETURN_IF_ERROR(CheckPixelCount(jpeg_.image_height, jpeg_.image_width));
    // Only in a single Huffman-coded scan does libjpeg notice that data is missing. Such a file may
    // lack its end marker.
    const bool needs_end_marker = jpeg_has_multiple_scans(&jpeg_) || jpeg_.arith_code;

    jpeg_start_decompress(&jpeg_);
    at::Tensor pixels =
        at::empty({jpeg_.output_height, jpeg_.output_width, jpeg_.output_components}, at::kByte);
    while (jpeg_.output_scanline < jpeg_.output_height && !lacks_data_) {
      JSAMPROW row = pixels.data_ptr<uint8_t>() + jpeg_.output_scanline * pixels.stride(0);
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
    lacks_data_ |= has_ended_ && needs_end_marker;
    // A JPEG stores its CMYK channels inverted.
    if (channels == 4)
      pixels = pixels.narrow(2, 0, 3).div(255).mul(pixels.narrow(2, 3, 1)).round().to(at::kByte);
    image_.pixels = pixels;
    return absl::OkStatus();
  }

  void ReadMetadata() {
    constexpr std::string_view kExif("Exif\0\0", 6);
    constexpr std::string_view kXmp("http://ns.adobe.com/xap/1.0/\0", 29);
    for (const auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (absl::ConsumePrefix(&data, kExif)) {
        image_.exif += data;
      } else if (absl::ConsumePrefix(&data, kXmp)) {
        image_.xmp = data;
      }
    }
  }

  static JpegDecoder& Of(j_common_ptr jpeg) {
    return *static_cast<JpegDecoder*>(jpeg->client_data);
  }

  [[noreturn]] static void OnError(j_common_ptr jpeg) {
    std::array<char, JMSG_LENGTH_MAX> message = {};
    jpeg->err->format_message(jpeg, message.data());
    throw CodecError(message.data());
  }

  // Files from cameras and editors cause many harmless warnings. These are the ones about pixels.
  static void OnMessage(j_common_ptr jpeg, int /*level*/) {
    JpegDecoder& decoder = Of(jpeg);
    const int code = jpeg->err->msg_code;
    if (code == JWRN_JPEG_EOF) decoder.has_ended_ = true;
    if (code == JWRN_HIT_MARKER || code == JWRN_MUST_RESYNC || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_ARITH_BAD_CODE) {
      decoder.image_.losses.is_damaged = true;
      decoder.lacks_data_ |= decoder.has_ended_;
    }
  }

  // Each scan costs a pass over the image, so a small file could take hours.
  static void OnProgress(j_common_ptr jpeg) {
    constexpr int kMaxScans = 500;
    if (Of(jpeg).jpeg_.input_scan_number > kMaxScans)
      throw CodecError(absl::StrCat("it has more than ", kMaxScans, " scans"));
  }

  jpeg_decompress_struct jpeg_ = {};
  jpeg_error_mgr errors_ = {};
  jpeg_progress_mgr progress_ = {};
  StoredImage image_;
  bool has_ended_ = false;   // Whether libjpeg has asked for bytes past the end of the file.
  bool lacks_data_ = false;  // Whether it needed them for pixels.
};

}  // namespace

absl::StatusOr<StoredImage> DecodeJpeg(std::string_view bytes) {
  return JpegDecoder().Decode(bytes);
}

}  // namespace lockstep
