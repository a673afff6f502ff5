// Estimates the memory that autograd holds, from shapes and a table of what operators save.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/graph/flow.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Each is in bytes, above what is held when the unit's forward or backward begins.
struct UnitMemory {
  int64_t forward_peak = 0;
  int64_t kept = 0;           // From its forward to its backward.
  int64_t backward_peak = 0;  // With the gradients of its parameters.
};

// `inputs` are one tile's, as meta tensors.
std::vector<UnitMemory> EstimateActivations(const Model& model, const Flow& flow,
                                            const std::vector<at::Tensor>& inputs);

}  // namespace lockstep
