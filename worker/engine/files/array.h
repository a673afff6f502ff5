#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/formats/safetensors.h"
#include "worker/engine/files/inputs.h"

namespace lockstep {

// A row-major array that stays in its file, and is read one range of elements at a time.
struct Array {
  InputFile input;
  StoredTensor stored;
  // Whether `input` computes its bytes row by row, which is much slower than to read them.
  bool is_computed = false;
  // Reads elements [first, first + count) as a 1-D CPU tensor of the stored dtype.
  absl::StatusOr<at::Tensor> Read(int64_t first, int64_t count) const;

  // Announces such a read; see Readable::WillRead.
  void WillRead(int64_t first, int64_t count) const {
    const int64_t size = ElementBytes(stored.dtype);
    input.file->WillRead(stored.offset + first * size, count * size);
  }
};

// Reads the header of a safetensors file, and returns its tensors by name. Errors name the file.
absl::StatusOr<std::map<std::string, Array>> OpenSafetensors(const InputFile& input);

// These convert between the dtype names of safetensors, such as "F32", and LibTorch's types.
// InvalidArgument means that the dtype is not supported.
absl::StatusOr<at::ScalarType> ScalarTypeOf(std::string_view dtype);
absl::StatusOr<std::string> DtypeName(at::ScalarType type);

}  // namespace lockstep
