// What a graph must not hold to run on a GPU, known before it runs.
#pragma once

#include <string>

#include "worker/engine/graph/call.h"

namespace lockstep {

// Names an operator for which CUDA has no kernel that repeats its bits; empty if there is none.
std::string WhyNotOnGpu(const Graph& graph);

// Why a pass cannot be recorded once and replayed; empty if nothing is known against it. `shapes`
// are a tile's values, as meta tensors.
std::string WhyNoReplay(const Graph& graph, const Values& shapes);

}  // namespace lockstep
