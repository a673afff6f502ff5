#pragma once

#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

// Replaces RMS norms, gated SiLUs and summed cross-entropies by the operators of ops/fused.cc,
// where `shapes` show that the result is the same. It rewrites the last node of each pattern, and
// leaves the others for RemoveDeadNodes.
void Fuse(Graph& graph, const RecordedShapes& shapes);

}  // namespace lockstep
