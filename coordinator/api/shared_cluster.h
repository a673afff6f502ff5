#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "coordinator/api/state_streams.h"
#include "coordinator/api/storage.h"
#include "coordinator/cluster/cluster.h"

namespace lockstep {

// Lets threads take turns at the cluster, in real time.
class SharedCluster {
 public:
  // One turn. That of `->` lasts to the end of the full expression.
  class Turn {
   public:
    explicit Turn(SharedCluster& shared);
    Turn(const Turn&) = delete;
    ~Turn();
    Cluster* operator->() const { return &shared_.cluster_; }

   private:
    SharedCluster& shared_;
  };

  // `feeds` hear the cluster's news.
  SharedCluster(JobStore& store, Storage& storage, Feeds& feeds, Cluster::Options options);

  Turn operator->() { return Turn(*this); }

  // The job as the last turn left it. This waits for no turn.
  absl::StatusOr<v1::Job> GetJob(const std::string& id);

 private:
  void Publish(const std::set<std::string>& news);

  JobStore& store_;
  Storage& storage_;
  Feeds& feeds_;
  absl::Mutex mutex_;
  Cluster cluster_;
  absl::Mutex copies_mutex_;
  // Of the unfinished jobs that there has been news of. The others are as they are stored.
  std::map<std::string, std::shared_ptr<const v1::Job>> copies_;
};

}  // namespace lockstep
