// Where sharding begins. The tensor plan says how a few weights are sharded, and the spatial cut
// how the first input is. A rule for each operator then derives the sharding of everything else.
#pragma once

#include <map>

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Shards the parameters that the model's tensor plan names, and their biases, into `slices`.
absl::StatusOr<std::map<ValueId, Cut>> ShardParameters(const Model& model, const Values& shapes,
                                                       int slices);

// Shards the graph's first input along `dim` into `slabs`.
absl::StatusOr<Cut> ShardInput(const Graph& graph, const Values& shapes, int64_t dim, int slabs);

// Shards the rows of tokens that are the graph's first input into `slices`.
absl::StatusOr<Cut> ShardTokens(const Graph& graph, const Values& shapes, int slices);

// For each value, finds the one node that reads its elements in training, or null if there is not
// exactly one.
std::vector<const Node*> OnlyReaders(const Graph& graph);

}  // namespace lockstep
