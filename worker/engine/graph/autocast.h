// What autocast does to the nodes of a graph.
#pragma once

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Whether autocast casts all of the node's floats to 16 bits before its kernel, on every device.
bool NarrowsArguments(const Node& node);

// Returns `x.to(dtype)`. Consecutive products that read the same `x` share one copy of it, but each
// keeps a backward of its own, so that their gradients still add in fp32.
at::Tensor SharedCast(const at::Tensor& x, at::ScalarType dtype);

}  // namespace lockstep
