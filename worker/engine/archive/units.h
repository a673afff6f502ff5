#pragma once

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Cuts a graph into units by its nodes' module paths: each outermost numbered module that holds at
// most half of the parameters, such as `layers.3`, and each module beside those. No border falls
// between a write and a live alias of it, and a final write to a value from an earlier unit goes to
// a copy.
void CutIntoUnits(Graph& graph);

}  // namespace lockstep
