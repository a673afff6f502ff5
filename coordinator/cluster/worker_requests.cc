#include "coordinator/cluster/worker_requests.h"

#include <algorithm>

#include "common/log.h"
#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/failure.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/cluster/checkpoints.h"
#include "coordinator/cluster/reconcile.h"
#include "coordinator/cluster/transitions.h"

namespace lockstep {
namespace {

absl::Status CheckRegistration(const v1::RegisterRequest& request) {
  constexpr int kMaxSlots = 4096;
  if (request.protocol() != kWorkerProtocol) {
    return absl::FailedPreconditionError(
        absl::StrCat("the worker speaks protocol ", std::max(request.protocol(), 1),
                     " and the coordinator ", kWorkerProtocol, "; install one release on both"));
  }
  const v1::Worker& worker = request.worker();
  if (worker.name().empty() || worker.slots() < 1 || worker.slots() > kMaxSlots ||
      (worker.device() != v1::CPU && worker.device() != v1::CUDA)) {
    return BadInput("a worker needs a name, a device and 1 to ", kMaxSlots, " slots");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WorkerStream> WorkerRequests::Register(const v1::RegisterRequest& request) {
  RETURN_IF_ERROR(CheckRegistration(request));
  const v1::Worker& worker = request.worker();
  ASSIGN_OR_RETURN(Lease * lease, request.lease_id().empty()
                                      ? GrantLease(worker)
                                      : state_.leases.Find(request.lease_id()));
  for (const auto& [active, attempt, part] : LivePartsOf(state_, *lease)) {
    if (std::ranges::count(request.attempt_ids(), attempt.id()) == 0) {
      // The worker never heard of this attempt, or has finished with it. The two cannot be told
      // apart, so it must not start the attempt now.
      AbortAttempt(active, attempt, Interruption("the coordinator was out of reach"));
      part.set_released(true);
      active.is_dirty = true;
    } else if (!lease->has_stream() && !attempt.has_failure()) {
      active.AddEvent(v1::Event::ATTEMPT_ADOPTED, "on worker " + worker.name(),
                      &active.RunOf(attempt));
    }
  }
  WorkerStream stream = state_.leases.Connect(*lease, state_.now.steady);
  state_.changed.insert(worker.name());
  Reconcile(state_);
  return stream;
}

absl::StatusOr<Lease*> WorkerRequests::GrantLease(const v1::Worker& worker) {
  RETURN_IF_ERROR(state_.leases.CheckNameIsFree(worker.name(), state_.now.steady));
  // A lease under this name was restored after a restart, but its worker has started afresh.
  if (Lease* restored = state_.leases.FindByName(worker.name()))
    DropWorker(state_, *restored, "gave up its lease");
  LogEvent("worker_joined", "with " + Counted(worker.slots(), "slot"), {{"worker", worker.name()}});
  return &state_.leases.Grant(state_.environment.NewId(), worker, state_.now.steady);
}

absl::StatusOr<v1::RegisterResponse> WorkerRequests::Assignments(const WorkerStream& stream) {
  ASSIGN_OR_RETURN(Lease * lease, state_.leases.FindByStream(stream));
  v1::RegisterResponse response;
  response.set_lease_id(lease->id);
  *response.mutable_lease() = ToProto(state_.options.lease);
  response.set_leaving(lease->leaving);
  response.set_removed(lease->removed);
  for (const auto& [active, attempt, part] : LivePartsOf(state_, *lease)) {
    v1::Assignment& assignment = *response.add_assignments() = AssignmentOf(active, attempt, part);
    assignment.set_checkpoint_folder(state_.environment.SharedFolder(attempt.id()));
  }
  return response;
}

absl::Status WorkerRequests::Heartbeat(const v1::HeartbeatRequest& request) {
  ASSIGN_OR_RETURN(Lease * lease, state_.leases.Renew(request.lease_id(), state_.now.steady));
  if (request.has_free_disk_bytes()) lease->worker.set_free_disk_bytes(request.free_disk_bytes());
  if (request.leaving() && !std::exchange(lease->leaving, true)) {
    state_.changed.insert(lease->worker.name());
    Reconcile(state_);
  }
  return absl::OkStatus();
}

void WorkerRequests::Disconnect(const WorkerStream& stream) {
  const absl::StatusOr<Lease*> lease = state_.leases.FindByStream(stream);
  if (!lease.ok()) return;
  DropWorker(state_, **lease, "disconnected");
  Reconcile(state_);
}

absl::Status WorkerRequests::Report(const v1::ReportAttemptRequest& request) {
  ASSIGN_OR_RETURN(const LivePart live, FindPart(request.lease_id(), request.attempt_id()));
  const v1::Report& report = request.report();
  const int64_t expected = live.part.sequence() + 1;
  if (request.sequence() < expected) return absl::OkStatus();
  for (const v1::Failure& failure : report.failures()) RecordFailure(state_, live, failure);
  live.part.set_released(report.released());
  if (request.sequence() > expected) {
    // An earlier report was lost, and storing later ones would leave a hole in the run's results.
    AbortAttempt(live.active, live.attempt, Interruption("the coordinator lost a report"));
    live.active.is_dirty = true;
  } else if (const absl::Status stored = StoreReport(live, report); !stored.ok()) {
    RecordFailure(state_, live, MakeFailure(v1::Failure::PERMANENT, stored.message()));
  }
  state_.changed.insert(live.active.job.id());
  if (report.released()) state_.changed.insert(live.part.worker().name());
  // Most reports only show progress, from which nothing follows for other jobs.
  if (!AreAllPartsReleased(live.attempt) && report.failures().empty() && !live.active.is_dirty)
    return absl::OkStatus();
  live.active.needs_notification = true;
  Reconcile(state_);
  return absl::OkStatus();
}

absl::Status WorkerRequests::StoreReport(const LivePart& live, const v1::Report& report) {
  ApplyProgress(live.active, live.attempt, report);
  // The report's number is saved in the same transaction as its content.
  live.part.set_sequence(live.part.sequence() + 1);
  const absl::Status stored = state_.stores.AddReport(live.active, live.attempt.run(), report);
  if (!stored.ok()) live.part.set_sequence(live.part.sequence() - 1);
  if (!stored.ok() || report.parts().empty()) return stored;
  return CommitCheckpoints(live.active, live.attempt, state_.stores, state_.environment);
}

absl::Status WorkerRequests::CheckAttempt(const std::string& lease_id,
                                          const std::string& attempt_id) {
  return FindPart(lease_id, attempt_id).status();
}

absl::StatusOr<SavedCheckpoint> WorkerRequests::RestorePoint(
    const v1::GetRestorePointRequest& request) {
  ASSIGN_OR_RETURN(const LivePart live, FindPart(request.lease_id(), request.attempt_id()));
  ASSIGN_OR_RETURN(auto saved,
                   state_.stores.checkpoints().Get(live.active.job.id(), live.attempt.run(),
                                                   live.attempt.start_step()));
  if (saved) return *std::move(saved);
  return absl::NotFoundError("the attempt does not start from a checkpoint");
}

absl::StatusOr<LivePart> WorkerRequests::FindPart(const std::string& lease_id,
                                                  const std::string& attempt_id) {
  if (const absl::StatusOr<Lease*> lease = state_.leases.Find(lease_id); lease.ok()) {
    for (const LivePart& live : LivePartsOf(state_, **lease)) {
      if (live.attempt.id() == attempt_id) return live;
    }
  }
  return absl::AbortedError(absl::StrCat("attempt ", attempt_id, " is over"));
}

}  // namespace lockstep
