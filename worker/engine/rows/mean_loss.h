#pragma once

#include "worker/engine/graph/recorded_shapes.h"

namespace lockstep {

// Appends the nodes that count the targets of the class loss `loss`, each with the weight of its
// class, and returns the count.
ValueId AppendTargetCount(const Node& loss, Graph& graph);

// If the loss is a fixed multiple of a mean cross-entropy or NLL over class targets, turns that
// mean into a sum and gives the graph a count. Ignored targets and class weights then count as they
// do in the whole batch.
//
// Returns whether the loss ends in such a mean, or in a mean over elements, which needs no rewrite.
bool SplitMeanLoss(Graph& graph, const RecordedShapes& shapes);

}  // namespace lockstep
