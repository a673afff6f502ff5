#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/schedule/buckets.h"

namespace lockstep {

// The settings that change memory and time, and never the result; see JobSpec.
struct Savers {
  bool recomputes = false;
  bool reshards = true;
  bool prefetches = true;
  int64_t bucket_size = INT64_MAX;
  std::vector<std::string> gather_groups = {};
};

// Each glob must match a module that has a parameter.
absl::Status CheckGatherGroups(const Graph& graph, const std::vector<std::string>& globs);

// A bucket's members are numbered as in `graph.state`.
std::vector<Bucket> BucketsOf(const Graph& graph, const Flow& flow, int ranks, const Savers& savers,
                              bool has_autocast);

}  // namespace lockstep
