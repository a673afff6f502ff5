#pragma once

#include <array>
#include <vector>

#include "worker/engine/partition/rule.h"

namespace lockstep {

// Rewrites a node that has no rule for its cuts as nodes that have: a row cut's bias is added after
// the sum, a norm takes its statistics by sums, and so on. Empty if there is no need, or no way.
// `sites` are by CutAxis. New values are appended to `shapes`, which the sites refer to.
std::vector<Node> Decompose(const std::array<Site, 2>& sites, Values& shapes);

}  // namespace lockstep
