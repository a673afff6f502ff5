#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/formats/safetensors.h"
#include "worker/engine/files/inputs.h"

namespace lockstep {

// A row-major array in a file, which is read a range at a time.
struct Array {
  InputFile input;
  StoredTensor stored;

  // Elements [first, first + count) as a 1-D CPU tensor of the stored dtype.
  absl::StatusOr<at::Tensor> Read(int64_t first, int64_t count) const;
};

// The tensors of a safetensors file. Errors name the file.
absl::StatusOr<std::map<std::string, Array>> OpenSafetensors(const InputFile& input);

// Between safetensors' names and LibTorch's types.
absl::StatusOr<at::ScalarType> ScalarTypeOf(std::string_view dtype);
absl::StatusOr<std::string> DtypeName(at::ScalarType type);

}  // namespace lockstep
