#include "worker/engine/files/array.h"

#include <ATen/ops/empty.h>

#include <array>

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
