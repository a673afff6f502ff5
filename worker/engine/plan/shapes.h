#pragma once

#include <vector>

#include "worker/engine/graph/call.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Every tensor of the graph as a meta tensor, for one tile's `inputs`, which are meta tensors too.
Values InferShapes(const Model& model, const std::vector<at::Tensor>& inputs);

}  // namespace lockstep
