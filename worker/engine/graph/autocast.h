// What autocast does to the nodes of a graph.
#pragma once

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Whether autocast gives all of the node's floats to its kernel in 16 bits, on every device.
bool NarrowsArguments(const Node& node);

// `x.to(dtype)`. Products that read the same `x` one after another share one copy of it, but each
// keeps a backward of its own, so that their gradients still add in fp32.
at::Tensor SharedCast(const at::Tensor& x, at::ScalarType dtype);

}  // namespace lockstep
