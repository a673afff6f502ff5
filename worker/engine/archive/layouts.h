#pragma once

#include "worker/engine/archive/shapes.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// An archive's views fit the strides that its tensors had on the exporter's device, and kernels of
// another device may give other strides. This makes the graph independent of them: a view that
// nothing writes through may copy, and any other gets its base in the recorded order of dims.
void SettleLayouts(Graph& graph, RecordedShapes& shapes);

}  // namespace lockstep
