// Finds the shapes of a graph's values without computing them.
#pragma once

#include "worker/engine/graph/call.h"

namespace lockstep {

// Returns a meta tensor, which has a shape and a dtype but no elements.
at::Tensor Meta(at::IntArrayRef shape, at::ScalarType dtype);

// Sets a node's results in `values` to meta tensors, given those of its arguments. It knows the
// operators that built-in models and decompositions use. If the arguments' shapes do not fit, it
// throws std::invalid_argument, which names the node.
void InferShapes(const Node& node, Values& values);

}  // namespace lockstep
