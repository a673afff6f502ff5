// Conventions about a graph's values that need no header of LibTorch.
#pragma once

#include <cstdint>

namespace lockstep {

// Numbers a value of a graph: an input, a tensor of the model, or a result of a node.
using ValueId = int;

// The label of a position that takes no part in the loss.
inline constexpr int64_t kIgnoredLabel = -100;

}  // namespace lockstep
