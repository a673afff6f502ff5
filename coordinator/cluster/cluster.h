#pragma once

#include <cstdint>
#include <list>
#include <set>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "coordinator/cluster/admin_requests.h"
#include "coordinator/cluster/job_requests.h"
#include "coordinator/cluster/state.h"
#include "coordinator/cluster/worker_requests.h"

namespace lockstep {

// Makes every decision about the unfinished jobs, the workers, and the attempts that place runs on
// workers. It has no thread, clock or file of its own, so a simulation can drive the code that
// ships. Not thread-safe, except that it lets go of its caller's lock for long work; see
// ClusterEnvironment::WithoutLock.
//
// Each request changes the ClusterState, and then calls Reconcile for all that follows from the
// change. An attempt is stored before any worker hears of it. It holds its slots until each of its
// workers has reaped its ranks or lost its lease. A job is final only when it has no attempt.
class Cluster {
 public:
  // `stores` and `environment` must outlive the cluster.
  Cluster(Stores& stores, ClusterEnvironment& environment, ClusterOptions options, ClusterTime now)
      : state_{stores, environment, options, now} {}
  Cluster(const Cluster&) = delete;

  // Loads the unfinished jobs, and gives their workers one lease's time to reconnect. Call it
  // first.
  absl::Status Recover();
  // Call it before each request and each Tick.
  void SetTime(ClusterTime now);
  // Ends the leases that have run out. Call it several times within a lease's duration.
  void Tick();

  // Judges one of the comparisons that wait for it. Calls must not overlap.
  void Judge();
  bool has_unjudged_jobs() const { return !state_.unjudged.empty(); }

  JobRequests& job_requests() { return job_requests_; }
  WorkerRequests& worker_requests() { return worker_requests_; }
  AdminRequests& admin_requests() { return admin_requests_; }

  // Returns the ids of the jobs that may have changed since the last call, and the names of the
  // workers whose assignments may have.
  std::set<std::string> TakeChanges() { return std::exchange(state_.changed, {}); }
  // The unfinished jobs, in the order in which they get slots.
  const std::list<ActiveJob>& unfinished_jobs() const { return state_.queue.jobs(); }
  // Returns one of those, or null.
  const ActiveJob* FindUnfinished(const std::string& id) { return state_.queue.Find(id); }
  // How many leases have run out since the coordinator started.
  int64_t leases_lost() const { return leases_lost_; }

 private:
  ClusterState state_;
  JobRequests job_requests_{state_};
  WorkerRequests worker_requests_{state_};
  AdminRequests admin_requests_{state_};
  int64_t leases_lost_ = 0;
};

}  // namespace lockstep
