#pragma once

#include "worker/engine/execute/tile.h"
#include "worker/engine/graph/graph.h"

namespace lockstep {

// Returns the smallest micro-batch that the graph takes, with at least `least_length` tokens in a
// row. A rank along the expert axis runs it in a round in which only its peers have samples. The
// rank then reaches its experts' nodes, forward and backward, exactly when they do.
Tile MakeStandIn(const Graph& graph, int64_t least_length, at::Device device);

}  // namespace lockstep
