// Finds, before a graph runs, the nodes that keep it from running on a GPU as promised.
#pragma once

#include <string>

#include "worker/engine/graph/call.h"

namespace lockstep {

// Names a node for which CUDA has no deterministic kernel. Returns "" if there is none.
std::string WhyNotOnGpu(const Graph& graph);

// Says why a pass cannot be captured once as a CUDA graph and then launched in each step. Returns
// "" if nothing is known against that. `shapes` are the values of one micro-batch, as meta tensors.
std::string WhyNoCudaGraph(const Graph& graph, const Values& shapes);

}  // namespace lockstep
