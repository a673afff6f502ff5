#pragma once

#include <array>
#include <vector>

#include "worker/engine/partition/rule.h"

namespace lockstep {

// Returns nodes that have rules, to stand in for a node that has none for its sharding. For
// example, a bias is added after the slices' products are summed, and a norm takes its statistics
// by sums. Returns no nodes if there is no need for that, or no way.
//
// `contexts` holds the node's context for each CutAxis. The shapes of new values are appended to
// `shapes`, which the contexts refer to. If `sync_group` is set, batch norm in training takes its
// statistics over groups of that many micro-batches.
std::vector<Node> Decompose(const std::array<RuleContext, 2>& contexts,
                            std::optional<int> sync_group, Values& shapes);

}  // namespace lockstep
