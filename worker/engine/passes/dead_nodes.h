#pragma once

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Removes every node that the loss, its count, the named outputs, the buffers and the assertions
// can do without.
void RemoveDeadNodes(Graph& graph);

}  // namespace lockstep
