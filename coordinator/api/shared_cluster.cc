#include "coordinator/api/shared_cluster.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/net/lease.h"
#include "common/status.h"
namespace lockstep {
namespace {

ClusterTime RealTime() { return {SteadyNow(), absl::Now()}; }

}  // namespace

SharedCluster::SharedCluster(Stores& stores, ServerEnvironment::Parts parts, StateStreams& streams,
                             ClusterOptions options)
    : stores_(stores),
      streams_(streams),
      environment_(parts,
                   [this](absl::FunctionRef<void()> work) {
                     Release();
                     work();
                     Acquire();
                   }),
      cluster_(stores, environment_, options, RealTime()),
      judge_(absl::InfiniteDuration(), [this] { Lock(*this)->Judge(); }) {}

void SharedCluster::Acquire() {
  mutex_.lock();
  const ClusterTime now = RealTime();
  locked_since_ = now.steady;
  cluster_.SetTime(now);
}

void SharedCluster::Release() {
  const std::set<std::string> changed = cluster_.TakeChanges();
  UpdateCopies(changed);
  const bool has_unjudged_jobs = cluster_.has_unjudged_jobs();
  const absl::Time now = SteadyNow();
  if (now >= window_end_) {
    longest_holds_ = {absl::ZeroDuration(), longest_holds_[0]};
    window_end_ = now + absl::Minutes(5);
  }
  longest_holds_[0] = std::max(longest_holds_[0], now - locked_since_);
  mutex_.unlock();
  streams_.Notify(changed);
  if (has_unjudged_jobs) judge_.Wake();
}

absl::Status SharedCluster::Recover() {
  absl::Status status = Lock(*this)->Recover();
  const absl::MutexLock lock(mutex_);
  longest_holds_ = {};
  return status;
}

absl::Duration SharedCluster::LongestHold() {
  const absl::MutexLock lock(mutex_);
  return std::ranges::max(longest_holds_);
}

absl::Status SharedCluster::Report(const v1::ReportAttemptRequest& request) {
  const Lock cluster(*this);
  ASSIGN_OR_RETURN(
      const WorkerRequests::AttemptFacts attempt,
      cluster->worker_requests().FindAttempt(request.lease_id(), request.attempt_id()));
  std::shared_ptr<absl::Mutex>& known = report_turns_[attempt.job_id];
  if (known == nullptr) known = std::make_shared<absl::Mutex>();
  const std::shared_ptr<absl::Mutex> turn = known;
  if (!turn->try_lock()) environment_.WithoutLock([&] { turn->lock(); });
  absl::Status status = cluster->worker_requests().Report(request);
  turn->unlock();
  if (turn.use_count() == 2) report_turns_.erase(attempt.job_id);
  return status;
}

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
