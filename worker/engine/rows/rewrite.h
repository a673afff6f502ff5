#pragma once

#include "worker/engine/rows/analysis.h"

namespace lockstep {

// Carries out a plan that has no obstacle, and records the shapes of the new values. Afterwards the
// mean of the micro-batches' losses, weighted by their rows, is the whole batch's loss. Returns
// whether any node was added, which may have left dead nodes.
bool RewriteForRows(const RowPlan& plan, Graph& graph, RecordedShapes& shapes);

}  // namespace lockstep
