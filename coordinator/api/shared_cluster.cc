#include "coordinator/api/shared_cluster.h"

#include "absl/time/clock.h"
#include "common/net/lease.h"
#include "common/status.h"

namespace lockstep {
namespace {

ClusterTime RealTime() { return {SteadyNow(), absl::Now()}; }

}  // namespace

SharedCluster::Lock::Lock(SharedCluster& shared) : shared_(shared) {
  shared_.mutex_.lock();
  shared_.cluster_.SetTime(RealTime());
}

SharedCluster::Lock::~Lock() {
  const std::vector<Path> trash = shared_.files_.TakeTrash();
  const std::set<std::string> changed = shared_.cluster_.TakeChanges();
  shared_.UpdateCopies(changed);
  shared_.mutex_.unlock();
  shared_.streams_.Notify(changed);
  // This comes after the unlocking, as heartbeats must not wait while large files are removed.
  for (const Path& path : trash) Remove(path);
}

SharedCluster::SharedCluster(Stores& stores, FileStore& files, Rendezvous& rendezvous,
                             StateStreams& streams, ClusterOptions options)
    : stores_(stores),
      files_(files),
      streams_(streams),
      environment_(files, rendezvous),
      cluster_(stores, environment_, options, RealTime()) {}

void SharedCluster::UpdateCopies(const std::set<std::string>& changed) {
  for (const std::string& id : changed) {
    const ActiveJob* active = cluster_.FindUnfinished(id);
    std::shared_ptr<const v1::Job> copy = active ? std::make_shared<v1::Job>(active->job) : nullptr;
    const absl::MutexLock lock(copies_mutex_);
    copy.swap(copies_[id]);
    if (active == nullptr) copies_.erase(id);
  }
}

absl::StatusOr<v1::Job> SharedCluster::GetJob(const std::string& id) {
  std::shared_ptr<const v1::Job> copy;
  {
    const absl::MutexLock lock(copies_mutex_);
    if (const auto found = copies_.find(id); found != copies_.end()) copy = found->second;
  }
  if (copy) return *copy;
  ASSIGN_OR_RETURN(ActiveJob stored, stores_.jobs().Get(id));
  return std::move(stored.job);
}

}  // namespace lockstep
