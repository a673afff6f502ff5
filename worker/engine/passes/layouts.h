#pragma once

#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

// Makes a graph independent of the strides that kernels give to their results.
//
// An archive's views fit the strides that its tensors had on the exporter's device, and kernels of
// another device may give other strides. So a view that nothing writes through becomes a reshape,
// which may copy. For any other view, the viewed tensor is first laid out as it was recorded.
void SettleLayouts(Graph& graph, RecordedShapes& shapes);

}  // namespace lockstep
