#include <ATen/ops/empty.h>
#include <webp/demux.h>

#include <cstring>
#include <memory>

#include "common/status.h"
#include "worker/engine/data/codecs.h"

namespace lockstep {
namespace {

// Returns the content of the first chunk with this name, or nothing.
std::string WebpChunk(const WebPDemuxer* file, const char* name) {
  WebPChunkIterator found = {};
  if (WebPDemuxGetChunk(file, name, 1, &found) == 0) return "";
  std::string content(reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return content;
}

}  // namespace

absl::StatusOr<StoredImage> DecodeWebp(std::string_view bytes) {
  const auto damaged = [] { return BadInput("it is a damaged or truncated WebP"); };
  const WebPData data = {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> file(WebPDemux(&data),
                                                                      WebPDemuxDelete);
  if (!file) return damaged();
  const int64_t height = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT);
  const int64_t width = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH);
  RETURN_IF_ERROR(CheckPixelCount(height, width));

  // The decoder of animations also reads still images, and puts a first frame on its canvas.
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* canvas = nullptr;
  int timestamp = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &canvas, &timestamp) == 0) return damaged();
  const at::Tensor rgba = at::empty({height, width, 4}, at::kByte);
  std::memcpy(rgba.data_ptr(), canvas, rgba.nbytes());
  return StoredImage{.pixels = rgba.narrow(2, 0, 3),
                     .exif = WebpChunk(file.get(), "EXIF"),
                     .xmp = WebpChunk(file.get(), "XMP "),
                     .losses = {.is_animated = WebPDemuxGetI(file.get(), WEBP_FF_FRAME_COUNT) > 1}};
}

}  // namespace lockstep
