#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "absl/status/statusor.h"

namespace lockstep {

// Gives elements [first, first + count) in row-major order, as a 1-D CPU tensor of any dtype.
using ElementReader = std::function<absl::StatusOr<at::Tensor>(int64_t first, int64_t count)>;

}  // namespace lockstep
