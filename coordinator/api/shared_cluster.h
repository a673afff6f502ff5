#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "coordinator/api/server_environment.h"
#include "coordinator/api/state_streams.h"
#include "coordinator/cluster/cluster.h"

namespace lockstep {

// Gives the server's threads access to the Cluster, one at a time, and tells it the real time.
class SharedCluster {
 public:
  // Exclusive access to the cluster. On release it refreshes the streams that the cluster's changes
  // concern, and removes the files that the cluster has discarded.
  class Lock {
   public:
    explicit Lock(SharedCluster& shared);
    Lock(const Lock&) = delete;
    ~Lock();
    Cluster* operator->() const { return &shared_.cluster_; }

   private:
    SharedCluster& shared_;
  };

  // The references must outlive this object.
  SharedCluster(Stores& stores, FileStore& files, Rendezvous& rendezvous, StateStreams& streams,
                ClusterOptions options);

  // Locks the cluster until the end of the full expression.
  Lock operator->() { return Lock(*this); }

  // Returns a job as the last holder of the lock left it, without waiting for the lock.
  absl::StatusOr<v1::Job> GetJob(const std::string& id);

 private:
  void UpdateCopies(const std::set<std::string>& changed);

  Stores& stores_;
  FileStore& files_;
  StateStreams& streams_;
  ServerEnvironment environment_;
  absl::Mutex mutex_;
  Cluster cluster_;
  absl::Mutex copies_mutex_;
  // Copies of the unfinished jobs that have changed since the start, by id. The database has the
  // current state of every other job.
  std::map<std::string, std::shared_ptr<const v1::Job>> copies_;
};

}  // namespace lockstep
