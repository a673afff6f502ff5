// Estimates the memory that autograd holds, from shapes and a table of what operators save.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/graph/call.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

// Each is in bytes, above what is held when the unit's forward or backward begins.
struct UnitMemory {
  int64_t outputs = 0;  // All that it keeps if it is recomputed.
  int64_t forward_peak = 0;
  int64_t kept = 0;           // From its forward to its backward.
  int64_t backward_peak = 0;  // With the gradients of its parameters.
};

// `shapes` are one tile's values, as meta tensors. This gives those that autocast narrows 16 bits.
// The parameters of `narrow` have them from the start.
Values UnderAutocast(const Graph& graph, Values shapes, const std::vector<int>& narrow);

// `shapes` are from UnderAutocast if `has_autocast`.
std::vector<UnitMemory> EstimateActivations(const Graph& graph, const Flow& flow,
                                            const Values& shapes, bool has_autocast);

}  // namespace lockstep
