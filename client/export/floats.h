// Converts between the float dtypes of safetensors, without linking LibTorch.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// Whether `dtype` is "BF16", "F16", "F32" or "F64".
bool IsFloat(std::string_view dtype);

// Converts whole elements from one float dtype to another, and rounds as PyTorch's Tensor.to does:
// to the nearest even, and from 64 to 16 bits by way of 32. Infinities and NaNs stay what they are.
//   OutOfRange: a finite value would become infinite. The message gives the value.
absl::StatusOr<std::string> ConvertFloats(std::string_view bytes, std::string_view from,
                                          std::string_view to);

}  // namespace lockstep
