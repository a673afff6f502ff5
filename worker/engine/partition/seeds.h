// The values at which cuts begin. All others follow by the operators' rules.
#pragma once

#include <map>

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// The cuts of the parameters that the model's tensor plan names, and of their biases.
absl::StatusOr<std::map<ValueId, Cut>> CutParameters(const Model& model, const Values& shapes,
                                                     int slices);

// The cut of the graph's first input.
absl::StatusOr<Cut> CutInput(const Graph& graph, const Values& shapes, int64_t dim, int slabs);

// For each value, the one node that reads it, or null.
std::vector<const Node*> OnlyReaders(const Graph& graph);

}  // namespace lockstep
