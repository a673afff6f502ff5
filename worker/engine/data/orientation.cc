#include "worker/engine/data/orientation.h"

#include <libexif/exif-data.h>

#include <memory>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace lockstep {
namespace {

constexpr int64_t kAsStored = 1;

std::optional<int64_t> OrientationInExif(std::string_view exif) {
  // Files have this header any number of times, and libexif wants it once.
  constexpr std::string_view kHeader("Exif\0\0", 6);
  while (exif.starts_with(kHeader)) exif.remove_prefix(kHeader.size());
  if (exif.empty()) return std::nullopt;
  const std::string block = absl::StrCat(kHeader, exif);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(exif_data_new(),
                                                                   exif_data_unref);
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(data.get(), reinterpret_cast<const unsigned char*>(block.data()),
                      static_cast<unsigned>(block.size()));
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->size < exif_format_get_size(entry->format)) return std::nullopt;
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  if (entry->format == EXIF_FORMAT_SHORT || entry->format == EXIF_FORMAT_SSHORT)
    return exif_get_short(entry->data, order);
  if (entry->format == EXIF_FORMAT_LONG || entry->format == EXIF_FORMAT_SLONG)
    return exif_get_long(entry->data, order);
  return kAsStored;
}

int64_t OrientationInXmp(std::string_view xmp) {
  constexpr std::string_view kName = "tiff:Orientation";
  for (size_t at = xmp.find(kName); at != std::string_view::npos; at = xmp.find(kName)) {
    xmp.remove_prefix(at + kName.size());
    const bool has_value = absl::ConsumePrefix(&xmp, "=\"") || absl::ConsumePrefix(&xmp, ">");
    if (has_value && !xmp.empty() && absl::ascii_isdigit(xmp[0])) return xmp[0] - '0';
  }
  return kAsStored;
}

}  // namespace

at::Tensor Upright(at::Tensor pixels, std::string_view exif, std::string_view xmp) {
  const int64_t turn = OrientationInExif(exif).value_or(OrientationInXmp(xmp));
  if (turn >= 5 && turn <= 8) pixels = pixels.transpose(0, 1);
  if (turn == 2 || turn == 3 || turn == 6 || turn == 7) pixels = pixels.flip(1);
  if (turn == 3 || turn == 4 || turn == 7 || turn == 8) pixels = pixels.flip(0);
  return pixels;
}

}  // namespace lockstep
