#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "absl/status/statusor.h"

namespace lockstep {

// Reads elements [first, first + count) of some tensor, counted in row-major order. The result is a
// 1-D CPU tensor, which may have any dtype. An undefined tensor leaves the elements unset.
using ElementReader = std::function<absl::StatusOr<at::Tensor>(int64_t first, int64_t count)>;

}  // namespace lockstep
