#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <variant>

#include "absl/status/statusor.h"
#include "worker/engine/files/element_reader.h"
#include "worker/engine/mesh/distributed_tensor.h"
#include "worker/engine/mesh/random_stream.h"

namespace lockstep {

// A normal distribution around 0. The elements [zeros_begin, zeros_end) are set to 0 instead.
struct RandomNormal {
  double deviation = 1;
  int64_t zeros_begin = 0;
  int64_t zeros_end = 0;
  // If above 0, the distribution is truncated at this distance from 0.
  double bound = 0;
};

// Says what a tensor of the model starts as. A double is the value of all its elements.
using InitialValue = std::variant<double, Distribution, RandomNormal, ElementReader>;

// Fills this rank's elements of the tensor, and reads no more than those.
absl::Status Initialise(const InitialValue& value, RandomStream stream,
                        const std::vector<ElementRange>& held);

}  // namespace lockstep
