// The safetensors format: a little-endian 64-bit length, that much JSON, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"

namespace lockstep {

// A row-major array within a file.
struct StoredTensor {
  std::string dtype;  // "F32", "BF16", "I64" and so on.
  std::vector<int64_t> shape;
  int64_t offset = 0;  // Of its first byte, from the start of the file.

  int64_t elements() const;
  int64_t bytes() const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

// The size of one element in bytes, or 0 if `dtype` is unknown.
int64_t ElementBytes(std::string_view dtype);

// The size of the array in bytes. Returns InvalidArgument for an unknown dtype, a negative dim or
// an overflow.
absl::StatusOr<int64_t> CheckedBytes(const StoredTensor& tensor);

// For example, "[2, 3]".
std::string ShapeText(std::span<const int64_t> shape);

// Reads the header, and checks that every tensor lies within the file.
absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const Readable& file);

// Lays `tensors` out in the order of their names, sets their offsets and returns the header.
std::string LayOutSafetensors(StoredTensors& tensors);

}  // namespace lockstep
