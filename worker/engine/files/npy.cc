#include "worker/engine/files/npy.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kMaxHeaderBytes = 1 << 16;

// The header is a Python dict. Returns the text between `open` and `close` in the value of `key`,
// or an empty string if there is none.
std::string_view HeaderValue(std::string_view header, std::string_view key, char open, char close) {
  const size_t at = header.find(absl::StrCat("'", key, "':"));
  if (at == std::string_view::npos) return "";
  const std::string_view rest =
      absl::StripLeadingAsciiWhitespace(header.substr(at + key.size() + 3));
  return rest.starts_with(open) ? rest.substr(1, rest.find(close, 1) - 1) : "";
}

absl::StatusOr<std::string> IntegerDtype(std::string_view descr) {
  if (descr.empty())
    return BadInput("its header names no plain dtype; save integers with numpy.save");
  if (descr.size() != 3 || (descr[1] != 'i' && descr[1] != 'u') ||
      std::string_view("<|=").find(descr[0]) == std::string_view::npos ||
      std::string_view("1248").find(descr[2]) == std::string_view::npos) {
    return BadInput("its dtype is '", descr.substr(0, 20),
                    "'; save little-endian integers, as ids.astype('int32') gives");
  }
  return absl::StrCat(descr[1] == 'i' ? "I" : "U", 8 * (descr[2] - '0'));
}

}  // namespace

absl::StatusOr<StoredTensor> ReadNpyHeader(const Readable& file) {
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  std::string start(std::min(size, kMaxHeaderBytes), '\0');
  RETURN_IF_ERROR(file.ReadAt(0, std::ssize(start), start.data()));
  if (start.starts_with("PK\3\4"))
    return BadInput(
        "it is a zip file, as numpy.savez and torch.save write; write it with numpy.save");
  if (start.size() < 12 || !start.starts_with(kMagic)) {
    return BadInput("it is not a .npy file; write it with numpy.save");
  }
  const int version = static_cast<unsigned char>(start[kMagic.size()]);
  if (version < 1 || version > 3) return BadInput("its .npy format is ", version, ", not 1 to 3");
  const size_t prefix = version == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, start.data() + 8, prefix - 8);
  if (prefix + length > start.size()) return BadInput("its header is truncated, or above 64 KiB");
  const std::string_view header = std::string_view(start).substr(prefix, length);

  StoredTensor array;
  array.offset = static_cast<int64_t>(prefix + length);
  ASSIGN_OR_RETURN(array.dtype, IntegerDtype(HeaderValue(header, "descr", '\'', '\'')));
  for (const std::string_view dim :
       absl::StrSplit(HeaderValue(header, "shape", '(', ')'), ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(dim, &array.shape.emplace_back()))
      return BadInput("its shape is damaged");
  }
  // With one dim, the header's fortran_order makes no difference.
  if (array.shape.size() != 1) {
    return BadInput("its shape is ", ShapeText(array.shape),
                    "; save a 1-D array, as ids.ravel() gives");
  }
  ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes(array));
  if (bytes != size - array.offset) {
    return BadInput("its header promises ", bytes, " bytes of data, but ", size - array.offset,
                    " follow; ",
                    bytes > size - array.offset ? "it is truncated" : "save one array to a file");
  }
  return array;
}

absl::StatusOr<Array> OpenNpy(const Inputs& inputs, const std::string& path,
                              const std::string& member) {
  Array array;
  ASSIGN_OR_RETURN(array.input, inputs.Open(path, member));
  ASSIGN_OR_RETURN(array.stored, Within(array.input.name, ReadNpyHeader(*array.input.file)));
  return array;
}

}  // namespace lockstep
