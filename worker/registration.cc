#include "worker/registration.h"

#include <algorithm>

#include "common/log.h"
#include "common/net/lease.h"
#include "common/proto_time.h"

namespace lockstep {

Registration::Registration(const WorkerContext& context, const v1::Worker& worker)
    : context_(context), stub_(context.coordinator), thread_([this, worker] {
        const absl::Status end =
            link_.Retry([&](grpc::ClientContext& rpc) { return Follow(worker, rpc); });
        const absl::MutexLock lock(state_mutex_);
        end_ = end;
      }) {}

Registration::~Registration() {
  StopAttempts();
  link_.Close();
  thread_.join();
}

absl::Status Registration::Maintain(bool is_leaving) {
  // The worker counts the lease from the sending of a heartbeat and the coordinator from its
  // arrival, so the worker always gives up first.
  const absl::Time now = SteadyNow();
  v1::HeartbeatRequest request;
  absl::Duration lease;
  absl::Duration left;
  {
    const absl::MutexLock lock(state_mutex_);
    if (!end_.ok() || wanted_.lease_id().empty()) return end_;
    request.set_lease_id(wanted_.lease_id());
    lease = FromProto(wanted_.lease());
    left = expiry_ - now;
  }
  if (left <= absl::ZeroDuration()) {
    return absl::DeadlineExceededError("the coordinator has not answered for " +
                                       absl::FormatDuration(lease));
  }
  if (now - last_beat_ < lease / kHeartbeatsPerLease && is_leaving == said_leaving_)
    return absl::OkStatus();
  request.set_leaving(is_leaving);
  request.set_free_disk_bytes(FreeBytes(context_.scratch_root.parent_path()));
  const absl::Status renewed =
      Call(stub_, &v1::WorkerService::Stub::Heartbeat, request, std::min(left, lease / 2)).status();
  if (!renewed.ok()) return IsTransient(renewed) ? absl::OkStatus() : renewed;
  last_beat_ = now;
  said_leaving_ = is_leaving;
  const absl::MutexLock lock(state_mutex_);
  expiry_ = now + lease;
  return absl::OkStatus();
}

bool Registration::MayLeave() {
  const absl::MutexLock lock(state_mutex_);
  return wanted_.assignments().empty() && (wanted_.leaving() || !is_connected_);
}

bool Registration::IsRemoved() {
  const absl::MutexLock lock(state_mutex_);
  return wanted_.removed();
}

bool Registration::IsConnected() {
  const absl::MutexLock lock(state_mutex_);
  return is_connected_;
}

absl::Status Registration::Follow(const v1::Worker& worker, grpc::ClientContext& rpc) {
  v1::RegisterRequest request;
  *request.mutable_worker() = worker;
  request.set_protocol(kWorkerProtocol);
  // Only this thread changes `wanted_`, so it may read it without the lock.
  request.set_lease_id(wanted_.lease_id());
  for (const v1::Assignment& known : wanted_.assignments())
    request.add_attempt_ids(known.attempt_id());

  const auto reader = stub_.Register(&rpc, request);
  for (v1::RegisterResponse wanted; reader->Read(&wanted);) {
    if (!wanted.has_lease()) {
      rpc.TryCancel();
      reader->Finish();
      return absl::FailedPreconditionError(
          "the coordinator speaks an earlier protocol; install one release on both");
    }
    Reconcile(wanted);
    const absl::MutexLock lock(state_mutex_);
    if (!is_connected_)
      LogEvent("registered", "the worker holds a lease", {{"worker", worker.name()}});
    if (wanted_.lease_id().empty()) expiry_ = SteadyNow() + FromProto(wanted.lease());
    wanted_ = wanted;
    is_connected_ = true;
  }
  const absl::Status finished = FromRpc(reader->Finish());
  const absl::MutexLock lock(state_mutex_);
  is_connected_ = false;
  return finished.ok() ? absl::AbortedError("the coordinator closed the stream") : finished;
}

void Registration::Reconcile(const v1::RegisterResponse& wanted) {
  const absl::MutexLock lock(attempts_mutex_);
  if (stopping_) return;
  std::erase_if(attempts_, [&](const auto& entry) {
    return std::ranges::count(wanted.assignments(), entry.first, &v1::Assignment::attempt_id) == 0;
  });
  for (const v1::Assignment& assignment : wanted.assignments()) {
    std::unique_ptr<Attempt>& attempt = attempts_[assignment.attempt_id()];
    if (attempt == nullptr)
      attempt = std::make_unique<Attempt>(context_, wanted.lease_id(), assignment);
    attempt->Follow(assignment);
  }
  std::erase_if(checkers_, [&](const auto& entry) {
    return std::ranges::count(wanted.checks(), entry.first, &v1::Check::id) == 0;
  });
  for (const v1::Check& check : wanted.checks()) checkers_.try_emplace(check.id(), context_, check);
}

void Registration::StopAttempts() {
  const absl::MutexLock lock(attempts_mutex_);
  stopping_ = true;
  for (const auto& [id, attempt] : attempts_) attempt->Abandon();
  attempts_.clear();
  checkers_.clear();
}

}  // namespace lockstep
