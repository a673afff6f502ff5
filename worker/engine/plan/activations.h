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

// Takes the meta tensors of one tile's values, and returns them with a 16-bit dtype wherever
// autocast would give one. `narrow` lists the parameters that are already gathered in 16 bits.
Values UnderAutocast(const Graph& graph, Values shapes, const std::vector<int>& narrow);

// `shapes` are from UnderAutocast if `has_autocast`.
std::vector<UnitMemory> EstimateActivations(const Graph& graph, const Flow& flow,
                                            const Values& shapes, bool has_autocast);

}  // namespace lockstep
