#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/daemon/chore.h"
#include "coordinator/api/server_environment.h"
#include "coordinator/api/state_streams.h"
#include "coordinator/cluster/cluster.h"

namespace lockstep {

// Gives the server's threads access to the Cluster, one at a time, and tells it the real time. A
// thread of its own judges the comparisons.
class SharedCluster {
 public:
  // Exclusive access to the cluster. On release it refreshes the streams that the cluster's changes
  // concern.
  class Lock {
   public:
    explicit Lock(SharedCluster& shared) : shared_(shared) { shared_.Acquire(); }
    Lock(const Lock&) = delete;
    ~Lock() { shared_.Release(); }

    Cluster* operator->() const { return &shared_.cluster_; }

   private:
    SharedCluster& shared_;
  };

  // The references must outlive this object.
  SharedCluster(Stores& stores, ServerEnvironment::Parts parts, StateStreams& streams,
                ClusterOptions options);

  // Locks the cluster until the end of the full expression.
  Lock operator->() { return Lock(*this); }

  // Calls Cluster::Recover. No worker waits for the lock yet, so the time is not counted.
  absl::Status Recover();

  // Passes a report on, after the reports of the same job that came before it.
  absl::Status Report(const v1::ReportAttemptRequest& request);

  // Returns a job as the last holder of the lock left it, without waiting for the lock.
  absl::StatusOr<v1::Job> GetJob(const std::string& id);

  // The longest that any thread has held the lock in the last five to ten minutes.
  absl::Duration LongestHold();

 private:
  void Acquire();
  void Release();
  void UpdateCopies(const std::set<std::string>& changed);

  Stores& stores_;
  StateStreams& streams_;
  ServerEnvironment environment_;

  absl::Mutex mutex_;
  Cluster cluster_;
  absl::Time locked_since_;
  // The longest hold in the window that ends at `window_end_`, and in the one before.
  std::array<absl::Duration, 2> longest_holds_ = {};
  absl::Time window_end_ = absl::InfinitePast();
  // The mutex for which a job's reports queue, while it has any.
  std::map<std::string, std::shared_ptr<absl::Mutex>> report_turns_;

  absl::Mutex copies_mutex_;
  // Copies of the unfinished jobs that have changed since the start, by id. The database has the
  // current state of every other job.
  std::map<std::string, std::shared_ptr<const v1::Job>> copies_;

  Chore judge_;
};

}  // namespace lockstep
