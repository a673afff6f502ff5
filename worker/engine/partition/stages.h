#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/graph/call.h"

namespace lockstep {

// Estimates the work of each unit's forward, roughly in multiply-adds.
std::vector<double> UnitCosts(const Graph& graph, const Values& shapes);

// Divides the units into balanced pipeline stages. Returns the first unit of each stage, followed
// by the number of units.
//   InvalidArgument: there are too many stages. The message names the numbers that work.
absl::StatusOr<std::vector<int>> CutIntoStages(const Graph& graph, const Values& shapes,
                                               int stages);

// Returns the largest number of stages that CutIntoStages accepts.
int MostStages(const Graph& graph);

}  // namespace lockstep
