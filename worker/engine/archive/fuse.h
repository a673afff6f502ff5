#pragma once

#include "worker/engine/archive/shapes.h"

namespace lockstep {

// Puts the operators of graph/fused.cc in place of the RMS norms, gated SiLUs and summed
// cross-entropies of a graph that has no units yet. Nodes that nothing reads may be left behind.
void Fuse(Graph& graph, const RecordedShapes& shapes);

}  // namespace lockstep
