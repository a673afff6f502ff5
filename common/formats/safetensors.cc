#include "common/formats/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <tuple>

#include "absl/strings/str_join.h"
#include "common/io/json.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

absl::StatusOr<std::vector<int64_t>> Counts(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return BadInput("has no list `", key, "`");
  std::vector<int64_t> counts;
  for (const Json& item : *list) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0) {
      return BadInput("`", key, "` must hold whole numbers from 0");
    }
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

absl::StatusOr<StoredTensor> ReadEntry(const Json& entry, int64_t data_start, int64_t file_size) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry["dtype"].is_string()) {
    return BadInput("has no dtype");
  }
  StoredTensor tensor;
  tensor.dtype = entry["dtype"].get<std::string>();
  ASSIGN_OR_RETURN(tensor.shape, Counts(entry, "shape"));
  ASSIGN_OR_RETURN(const std::vector<int64_t> range, Counts(entry, "data_offsets"));
  ASSIGN_OR_RETURN(const int64_t bytes, CheckedBytes(tensor));
  if (range.size() != 2 || range[1] - range[0] != bytes) {
    return BadInput("its data_offsets do not span the ", bytes, " bytes of its shape");
  }
  if (range[1] > file_size - data_start) {
    return BadInput("ends ", range[1] - (file_size - data_start),
                    " bytes past the end of the file, which is truncated; copy it again");
  }
  tensor.offset = data_start + range[0];
  return tensor;
}

// The format gives each byte after the header to exactly one tensor.
absl::Status CheckEndToEnd(const StoredTensors& tensors, int64_t data_start, int64_t file_size) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> spans;
  for (const auto& [name, tensor] : tensors)
    spans.emplace_back(tensor.offset, tensor.bytes(), name);
  std::ranges::sort(spans);
  int64_t end = data_start;
  for (const auto& [offset, bytes, name] : spans) {
    if (offset != end) {
      return BadInput("tensor ", name, ": its data_offsets begin at ", offset - data_start,
                      ", but the tensors before it end at ", end - data_start,
                      "; write the file again with safetensors' save_file");
    }
    end += bytes;
  }
  if (end == file_size) return absl::OkStatus();
  return BadInput("has ", Counted(file_size - end, "byte"),
                  " after its last tensor; copy it again");
}

}  // namespace

int64_t StoredTensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int64_t StoredTensor::bytes() const { return elements() * ElementBytes(dtype); }

int64_t ElementBytes(std::string_view dtype) {
  if (dtype == "F64" || dtype == "I64" || dtype == "U64") return 8;
  if (dtype == "F32" || dtype == "I32" || dtype == "U32") return 4;
  if (dtype == "F16" || dtype == "BF16" || dtype == "I16" || dtype == "U16") return 2;
  if (dtype == "I8" || dtype == "U8" || dtype == "BOOL") return 1;
  return 0;
}

absl::StatusOr<int64_t> CheckedBytes(const StoredTensor& tensor) {
  int64_t bytes = ElementBytes(tensor.dtype);
  if (bytes == 0) return BadInput("has the unsupported dtype ", tensor.dtype);
  for (const int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      return BadInput("has the impossible shape ", ShapeText(tensor.shape));
    }
  }
  return bytes;
}

std::string ShapeText(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const Readable& file) {
  ASSIGN_OR_RETURN(const int64_t file_size, file.Size());
  if (file_size < kLengthBytes) return BadInput("is empty or truncated (", file_size, " bytes)");
  uint64_t length = 0;
  RETURN_IF_ERROR(file.ReadAt(0, kLengthBytes, &length));
  if (std::memcmp(&length, "version ", kLengthBytes) == 0) {
    return BadInput("is a Git LFS pointer, not the data; run `git lfs pull`");
  }
  if (length > kMaxHeaderBytes) {
    return BadInput("is not a safetensors file; write it with safetensors' save_file");
  }
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  if (data_start > file_size) return BadInput("is truncated within its header; copy it again");
  std::string text(length, '\0');
  RETURN_IF_ERROR(file.ReadAt(kLengthBytes, std::ssize(text), text.data()));
  ASSIGN_OR_RETURN(const Json header, Within("safetensors header", ParseJsonObject(text)));

  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    ASSIGN_OR_RETURN(tensors[name],
                     Within("tensor " + name, ReadEntry(entry, data_start, file_size)));
  }
  RETURN_IF_ERROR(CheckEndToEnd(tensors, data_start, file_size));
  return tensors;
}

std::string LayOutSafetensors(StoredTensors& tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t end = 0;
  for (auto& [name, tensor] : tensors) {
    tensor.offset = end;
    end += tensor.bytes();
    header[name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {tensor.offset, end}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (auto& [name, tensor] : tensors) tensor.offset += std::ssize(text);
  return text;
}

}  // namespace lockstep
