#pragma once

#include <cstdint>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "common/lease.h"
#include "coordinator/cluster.h"
#include "coordinator/storage.h"

namespace lockstep {

// Lets threads take turns at the cluster, in real time.
class SharedCluster {
 public:
  // One turn, which lasts to the end of the full expression.
  class Turn {
   public:
    explicit Turn(SharedCluster& shared) : shared_(shared) {
      shared_.mutex_.lock();
      shared_.cluster_.SetTime(Now());
    }
    Turn(const Turn&) = delete;
    // Heartbeats must not wait while large files are removed.
    ~Turn() {
      const std::vector<Path> trash = shared_.storage_.TakeTrash();
      shared_.mutex_.unlock();
      for (const Path& path : trash) Remove(path);
    }
    Cluster* operator->() const { return &shared_.cluster_; }

   private:
    SharedCluster& shared_;
  };

  SharedCluster(JobStore& store, Storage& storage, Cluster::Options options)
      : storage_(storage), cluster_(store, storage, options, Now()) {}

  Turn operator->() { return Turn(*this); }

  // Waits until something has changed since a call returned `seen`, which starts at 0.
  uint64_t AwaitChange(uint64_t seen, absl::Duration timeout) {
    const auto has_changed = [&] { return cluster_.version() != seen; };
    const absl::MutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&has_changed), timeout);
    return cluster_.version();
  }

 private:
  static Cluster::Time Now() { return {SteadyNow(), absl::Now()}; }

  absl::Mutex mutex_;
  Storage& storage_;
  Cluster cluster_;
};

}  // namespace lockstep
