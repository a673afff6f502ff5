#include "coordinator/api/shared_cluster.h"

#include "absl/time/clock.h"
#include "common/net/lease.h"
#include "common/status.h"

namespace lockstep {
namespace {

Cluster::Time Now() { return {SteadyNow(), absl::Now()}; }

}  // namespace

SharedCluster::Turn::Turn(SharedCluster& shared) : shared_(shared) {
  shared_.mutex_.lock();
  shared_.cluster_.SetTime(Now());
}

SharedCluster::Turn::~Turn() {
  const std::vector<Path> trash = shared_.storage_.TakeTrash();
  const std::set<std::string> news = shared_.cluster_.TakeNews();
  shared_.Publish(news);
  shared_.mutex_.unlock();
  shared_.feeds_.Announce(news);
  // Heartbeats must not wait while large files are removed.
  for (const Path& path : trash) Remove(path);
}

SharedCluster::SharedCluster(JobStore& store, Storage& storage, Feeds& feeds,
                             Cluster::Options options)
    : store_(store), storage_(storage), feeds_(feeds), cluster_(store, storage, options, Now()) {}

void SharedCluster::Publish(const std::set<std::string>& news) {
  for (const std::string& id : news) {
    const ActiveJob* active = cluster_.FindJob(id);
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
  ASSIGN_OR_RETURN(ActiveJob stored, store_.Get(id));
  return std::move(stored.job);
}

}  // namespace lockstep
