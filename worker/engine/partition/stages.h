#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/graph/call.h"

namespace lockstep {

// The arithmetic of each unit's forward, roughly in multiply-adds.
std::vector<double> UnitCosts(const Graph& graph, const Values& shapes);

// The borders of balanced pipeline stages; see Stage. InvalidArgument names the sizes that work.
absl::StatusOr<std::vector<int>> CutIntoStages(const Graph& graph, const Values& shapes,
                                               int stages);

// The most stages for which that works.
int MostStages(const Graph& graph);

}  // namespace lockstep
