#pragma once

#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

// If the loss is a fixed multiple of a mean cross-entropy or NLL over class targets, turns that
// mean into a sum and gives the graph a count. Ignored targets and class weights then count as they
// do in the whole batch.
//
// Returns whether the micro-batches' losses are known to add up to the whole batch's. That is also
// true of a mean over elements, which needs no rewrite.
bool SplitMeanLoss(Graph& graph, const RecordedShapes& shapes);

}  // namespace lockstep
