#include "worker/registration.h"

#include <algorithm>

#include "absl/log/log.h"
#include "common/lease.h"
#include "common/rpc.h"

namespace lockstep {

Registration::Registration(const Site& site, const v1::Worker& worker)
    : site_(site), stub_(site.coordinator), thread_(&Registration::Follow, this, worker) {}

Registration::~Registration() {
  StopAttempts();
  stream_.TryCancel();
  thread_.join();
}

absl::Status Registration::Heartbeat() {
  v1::HeartbeatRequest request;
  {
    const absl::MutexLock lock(state_mutex_);
    if (!end_.ok() || lease_.empty()) return end_;
    request.set_lease_id(lease_);
  }
  return Call(stub_, &v1::WorkerService::Stub::Heartbeat, request, kLease).status();
}

void Registration::Follow(const v1::Worker& worker) {
  v1::RegisterRequest request;
  *request.mutable_worker() = worker;
  stream_.set_wait_for_ready(true);
  const auto reader = stub_.Register(&stream_, request);
  for (v1::RegisterResponse wanted; reader->Read(&wanted);) {
    {
      const absl::MutexLock lock(state_mutex_);
      LOG_IF(INFO, lease_.empty()) << "registered as " << worker.name();
      lease_ = wanted.lease_id();
    }
    Reconcile(wanted);
  }
  const absl::Status finished = FromRpc(reader->Finish());
  End(finished.ok() ? absl::AbortedError("the coordinator closed the stream") : finished);
  StopAttempts();
}

void Registration::Reconcile(const v1::RegisterResponse& wanted) {
  const absl::MutexLock lock(attempts_mutex_);
  if (stopping_) return;
  std::erase_if(attempts_, [&](const auto& entry) {
    return std::ranges::count(wanted.assignments(), entry.first, &v1::Assignment::attempt_id) == 0;
  });
  for (const v1::Assignment& assignment : wanted.assignments()) {
    std::unique_ptr<Attempt>& attempt = attempts_[assignment.attempt_id()];
    if (attempt == nullptr) {
      attempt = std::make_unique<Attempt>(site_, wanted.lease_id(), assignment,
                                          [this](const absl::Status& cause) { End(cause); });
    }
    if (assignment.stop()) attempt->Stop();
  }
}

void Registration::StopAttempts() {
  const absl::MutexLock lock(attempts_mutex_);
  stopping_ = true;
  for (const auto& [id, attempt] : attempts_) attempt->Stop();
  attempts_.clear();
}

void Registration::End(const absl::Status& cause) {
  const absl::MutexLock lock(state_mutex_);
  end_.Update(cause);
}

}  // namespace lockstep
