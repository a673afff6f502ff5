#pragma once

#include "worker/engine/archive/shapes.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// If the loss is a mean cross-entropy or NLL over class targets, makes it a sum and adds its count,
// so that ignored targets and class weights count as in the whole batch. Returns whether the tiles'
// losses are then known to add up to the whole batch's, as they also do for a mean over elements.
bool SplitMeanLoss(Graph& graph, const RecordedShapes& shapes);

}  // namespace lockstep
