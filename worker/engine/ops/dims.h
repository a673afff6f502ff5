// Reads from a node's arguments which dims it works along, and how it reorders them.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "worker/engine/ops/node.h"

namespace lockstep {

// Counts a negative `dim` from the end of a tensor with `dims` dims.
inline int64_t WrappedDim(int64_t dim, int64_t dims) { return dim < 0 ? dim + dims : dim; }

// Returns the dims that the node's `dim`, `dims`, `dimension`, or `dim1` and `dim2` name. If it
// names none, it works along all.
std::set<int64_t> NamedDims(const Node& node, int64_t dims);

// Returns the dims of the node's `normalized_shape`, or else the last dim.
std::set<int64_t> NormalisedDims(const Node& node, int64_t dims);

// For an operator that permutes dims, returns the place in the result of the argument's dim `dim`.
int64_t PermutedDim(const Node& node, int64_t dims, int64_t dim);

}  // namespace lockstep
