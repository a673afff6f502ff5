// Builds small input files for tests, by the specifications of their formats.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "common/io/file.h"
#include "common/io/json.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "worker/engine/files/inputs.h"

namespace lockstep {

using Integers = std::vector<int64_t>;

// Matches an InvalidArgument status whose message contains `text`.
inline testing::Matcher<absl::Status> IsRefusal(const std::string& text) {
  return testing::AllOf(testing::Property(&absl::Status::code, absl::StatusCode::kInvalidArgument),
                        testing::Property(&absl::Status::message, testing::HasSubstr(text)));
}

// A tensor's elements in row-major order.
inline Integers IntegersOf(const at::Tensor& tensor) {
  const at::Tensor wide = tensor.to(at::kLong).contiguous();
  return {wide.const_data_ptr<int64_t>(), wide.const_data_ptr<int64_t>() + wide.numel()};
}

// Each number as `width` little-endian bytes.
inline std::string LittleEndian(const Integers& numbers, int width) {
  std::string bytes;
  for (const int64_t number : numbers) {
    for (int i = 0; i < width; ++i) bytes += static_cast<char>(number >> 8 * i);
  }
  return bytes;
}

// `descr` and `shape` are written as in Python, such as "<i4" and "(3,)".
inline std::string NpyFile(std::string_view descr, std::string_view shape, std::string_view data,
                           int version = 1) {
  const int length_bytes = version == 1 ? 2 : 4;
  std::string header =
      absl::StrCat("{'descr': '", descr, "', 'fortran_order': False, 'shape': ", shape, ", }");
  header.resize(128 - 8 - length_bytes - 1, ' ');
  header += '\n';
  return absl::StrCat("\x93NUMPY", LittleEndian({version}, 2),
                      LittleEndian({std::ssize(header)}, length_bytes), header, data);
}

struct SafetensorsEntry {
  std::string name;
  std::string dtype;
  Integers shape;
  std::string data;
};

inline std::string SafetensorsFile(const std::vector<SafetensorsEntry>& entries) {
  Json header;
  std::string data;
  for (const SafetensorsEntry& entry : entries) {
    header[entry.name] = {{"dtype", entry.dtype},
                          {"shape", entry.shape},
                          {"data_offsets", {data.size(), data.size() + entry.data.size()}}};
    data += entry.data;
  }
  return LittleEndian({std::ssize(header.dump())}, 8) + header.dump() + data;
}

inline Path NewTestPath() { return testing::TempDir() + RandomHex(); }

// Writes a file, and makes it the input `path`, or the file `member` of that folder.
inline void AddInput(Inputs& inputs, const std::string& path, std::string_view content,
                     const std::string& member = "") {
  const Path location = NewTestPath();
  ASSERT_EQ(WriteFile(location, content), absl::OkStatus());
  inputs.Add(path, member, location);
}

}  // namespace lockstep
