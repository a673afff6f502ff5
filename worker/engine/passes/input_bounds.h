#pragma once

#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

// Narrows the range of each integer input that indexes an embedding or is the target of a loss, so
// that the data can be checked against that range before training.
void BoundInputs(Graph& graph, const RecordedShapes& shapes);

}  // namespace lockstep
