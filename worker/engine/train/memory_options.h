#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/schedule/buckets.h"

namespace lockstep {

// The settings that trade memory against time, and never change a result.
struct MemoryOptions {
  // Whether a unit's forward runs again before its backward, in place of keeping its activations.
  bool recomputes = false;
  // Whether all-gathered parameters are freed between a unit's forward and its backward.
  bool reshards = true;
  // Whether the next unit's all-gather starts while the current unit computes.
  bool prefetches = true;
  // These two are the JobSpec's fields of the same names.
  int64_t bucket_size = INT64_MAX;
  std::vector<std::string> gather_groups = {};
};

// A deprecated alias of MemoryOptions, for programs written against release 0.2.
using Savers = MemoryOptions;

// Checks that each glob matches a module that has a parameter.
absl::Status CheckGatherGroups(const Graph& graph, const std::vector<std::string>& globs);

// Lays the graph's parameters out in buckets, to be sharded over `ranks`. A bucket's members are
// numbered as in `graph.state`.
std::vector<Bucket> BucketsOf(const Graph& graph, const Flow& flow, int ranks,
                              const MemoryOptions& options, bool has_autocast);

}  // namespace lockstep
