// The roles of numbers: the sizes that a graph reads from tensors, and its arithmetic on them.
#pragma once

#include <optional>
#include <vector>

#include "worker/engine/rows/rule.h"

namespace lockstep {

// Returns the role of the node's result if the node reads a size or computes with numbers.
std::optional<RowRole> RoleOfNumber(const Node& node, const ExampleBatch& example,
                                    const std::vector<RowRole>& roles);

}  // namespace lockstep
