#pragma once

#include <array>
#include <vector>

#include "worker/engine/partition/rule.h"

namespace lockstep {

// Rewrites a node that has no rule for its cuts as nodes that have: a row cut's bias is added after
// the sum, a norm takes its statistics by sums, and so on. Empty if there is no need, or no way.
// `sites` are by CutAxis. New values are appended to `shapes`, which the sites refer to.
// Batch norm in training takes its statistics over groups of `sync_group` data tiles, if that is
// set.
std::vector<Node> Decompose(const std::array<Site, 2>& sites, std::optional<int> sync_group,
                            Values& shapes);

}  // namespace lockstep
