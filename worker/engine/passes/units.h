#pragma once

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Divides a graph that has no units into units, by the module paths of its nodes.
//
// Each outermost numbered module that holds at most half of the parameters, such as `layers.3`,
// becomes a unit, and so does each module beside those. No boundary falls between a write in place
// and a live alias of the written value. A final write to a value from an earlier unit is made to a
// copy instead.
void DivideIntoUnits(Graph& graph);

}  // namespace lockstep
