#pragma once

#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

enum class Fusions : uint8_t {
  // Those that the bits of a `model.exported` depend on, and that therefore stay as they are.
  kOfArchives,
  // Also rotary embeddings, and further spellings of the RMS norm.
  kAll,
};

// Replaces RMS norms, gated SiLUs and summed cross-entropies by the operators of ops/fused.cc,
// where `shapes` show that the result is the same. It rewrites the last node of each pattern, and
// leaves the others for RemoveDeadNodes.
void Fuse(Graph& graph, const RecordedShapes& shapes, Fusions fusions = Fusions::kOfArchives);

}  // namespace lockstep
