#include "worker/engine/files/array.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <vector>

#include "common/status.h"

namespace lockstep {
namespace {

constexpr auto kTypes =
    std::to_array<std::pair<std::string_view, at::ScalarType>>({{"BOOL", at::kBool},
                                                                {"U8", at::kByte},
                                                                {"I8", at::kChar},
                                                                {"U16", at::kUInt16},
                                                                {"I16", at::kShort},
                                                                {"U32", at::kUInt32},
                                                                {"I32", at::kInt},
                                                                {"U64", at::kUInt64},
                                                                {"I64", at::kLong},
                                                                {"F16", at::kHalf},
                                                                {"BF16", at::kBFloat16},
                                                                {"F32", at::kFloat},
                                                                {"F64", at::kDouble}});

// The safetensors library requires the tensors to fill the file after its header. Bytes that belong
// to no tensor, or to two, mean that the header does not describe the data.
absl::Status CheckCoverage(const File& file, const StoredTensors& tensors) {
  int64_t header_bytes = 0;
  RETURN_IF_ERROR(file.ReadAt(0, sizeof(header_bytes), &header_bytes));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  std::vector<std::pair<int64_t, int64_t>> spans = {{size, 0}};
  for (const auto& [name, tensor] : tensors) spans.emplace_back(tensor.offset, tensor.bytes());
  std::ranges::sort(spans);
  int64_t end = static_cast<int64_t>(sizeof(header_bytes)) + header_bytes;
  for (const auto& [offset, bytes] : spans) {
    if (offset > end) {
      return BadInput(offset - end, " bytes at offset ", end,
                      " belong to no tensor; write it with one call of safetensors' save_file");
    }
    if (offset < end) {
      return BadInput("two tensors overlap at offset ", offset,
                      "; write it with safetensors' save_file");
    }
    end += bytes;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<at::Tensor> Array::Read(int64_t first, int64_t count) const {
  ASSIGN_OR_RETURN(const at::ScalarType type, Within(input.name, ScalarTypeOf(stored.dtype)));
  // Any byte but 0 means true.
  at::Tensor values = at::empty({count}, type == at::kBool ? at::kByte : type);
  const int64_t size = values.element_size();
  RETURN_IF_ERROR(Within(input.name, input.file->ReadAt(stored.offset + first * size, count * size,
                                                        values.data_ptr())));
  return values.to(type);
}

absl::StatusOr<std::map<std::string, Array>> OpenSafetensors(const InputFile& input) {
  ASSIGN_OR_RETURN(const StoredTensors tensors,
                   Within(input.name, ReadSafetensorsHeader(*input.file)));
  RETURN_IF_ERROR(Within(input.name, CheckCoverage(*input.file, tensors)));
  std::map<std::string, Array> arrays;
  for (const auto& [name, stored] : tensors) arrays[name] = {input, stored};
  return arrays;
}

absl::StatusOr<at::ScalarType> ScalarTypeOf(std::string_view dtype) {
  for (const auto& [name, type] : kTypes) {
    if (name == dtype) return type;
  }
  return BadInput("the dtype ", dtype, " cannot be read; save floats in 16, 32 or 64 bits");
}

absl::StatusOr<std::string> DtypeName(at::ScalarType type) {
  for (const auto& [name, known] : kTypes) {
    if (known == type) return std::string(name);
  }
  return BadInput("tensors of the type ", c10::toString(type), " are not supported");
}

}  // namespace lockstep
