#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/cluster/environment.h"
#include "coordinator/cluster/job_queue.h"
#include "coordinator/cluster/lease_table.h"
#include "coordinator/cluster/placement.h"
#include "coordinator/store/stores.h"
#include "coordinator/store/team_store.h"
#include "coordinator/store/worker_store.h"

namespace lockstep {

struct ClusterOptions {
  // How long a worker may be silent before its ranks are given up.
  absl::Duration lease;
  // Whether workers can outlive the coordinator. If so, a restarted coordinator waits for them, and
  // adopts their running attempts.
  bool adopts = true;
  // Whether files lie in object storage, which workers of an earlier protocol cannot reach.
  bool has_object_storage = false;
};

struct ClusterTime {
  // From a clock that never jumps. Leases and deadlines use it.
  absl::Time steady;
  // From the wall clock. Times that are stored use it.
  absl::Time date;
};

// The data on which the parts of a Cluster work.
//
// Each part of an attempt that is not released belongs to a lease in `leases`. DropWorker keeps
// that true by releasing a worker's parts before it ends the lease.
struct ClusterState {
  Stores& stores;
  ClusterEnvironment& environment;
  const ClusterOptions options;
  ClusterTime now;

  JobQueue queue = {};
  LeaseTable leases{options.lease};
  WorkerStore workers{stores.database()};
  TeamStore teams{stores.database()};
  // The ids of the jobs and the names of the workers whose streams must be refreshed.
  std::set<std::string> changed = {};
  // The ids of the comparisons that must be judged again.
  std::set<std::string> unjudged = {};
  // Until this time, workers may still be on their way back after the coordinator's restart.
  absl::Time reconnect_deadline = absl::InfinitePast();
  // For each attempt whose ranks are being killed, by its id, the time when that began.
  std::map<std::string, absl::Time> killing_since = {};

  // Whether runs must leave the worker, at its own request or an admin's.
  bool IsDraining(const Lease& lease) const;
  // Returns the worker with `draining`, `cordoned` and `quarantined_slots` filled in.
  v1::Worker DescribeWorker(const Lease& lease) const;
  // Returns the connected workers, by name. Their `free_slots` are all slots that may get a rank,
  // including those that have one.
  std::vector<WorkerView> ConnectedWorkers() const;
};

}  // namespace lockstep
