#include "coordinator/cluster/worker_requests.h"

#include <algorithm>

#include "common/log.h"
#include "common/net/lease.h"
#include "common/proto_time.h"
#include "common/spec/failure.h"
#include "common/spec/root_files.h"
#include "common/status.h"
#include "common/text.h"
#include "coordinator/cluster/checkpoints.h"
#include "coordinator/cluster/judging.h"
#include "coordinator/cluster/reconcile.h"
#include "coordinator/cluster/transitions.h"

namespace lockstep {
namespace {

absl::Status CheckRegistration(const v1::RegisterRequest& request, const ClusterOptions& options) {
  constexpr int kMaxSlots = 4096;
  const int oldest = options.has_object_storage ? kWorkerProtocol : kOldestWorkerProtocol;
  if (request.protocol() < oldest || request.protocol() > kWorkerProtocol) {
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

// Whether the reference has just taken the step in which a candidate failed.
bool HasPassedFailedCandidate(const v1::Job& before, const v1::Job& after) {
  return std::ranges::any_of(after.runs(), [&](const v1::Run& run) {
    return run.state() == v1::FAILED && before.runs(0).step() <= run.step() &&
           run.step() < after.runs(0).step();
  });
}

}  // namespace

absl::StatusOr<WorkerStream> WorkerRequests::Register(const v1::RegisterRequest& request) {
  RETURN_IF_ERROR(CheckRegistration(request, state_.options));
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
  const v1::Report& report = request.report();
  absl::Status stored;
  {
    ASSIGN_OR_RETURN(const LivePart live, FindPart(request.lease_id(), request.attempt_id()));
    const int64_t expected = live.part.sequence() + 1;
    if (request.sequence() >= expected) {
      for (const v1::Failure& failure : report.failures()) RecordFailure(state_, live, failure);
    }
    // An earlier report was lost, and storing later ones would leave a hole in the run's results.
    if (request.sequence() > expected)
      AbortAttempt(live.active, live.attempt, Interruption("the coordinator lost a report"));
    if (request.sequence() == expected) stored = StoreReport(request);
  }
  ASSIGN_OR_RETURN(const LivePart live, FindPart(request.lease_id(), request.attempt_id()));
  if (!stored.ok())
    RecordFailure(state_, live, MakeFailure(v1::Failure::PERMANENT, stored.message()));
  state_.changed.insert(live.active.job.id());
  // This comes last, so that the attempt cannot end before its checkpoint is committed. It also
  // holds for a repeated report, as the coordinator may have died just before.
  if (report.released()) {
    live.part.set_released(true);
    live.active.is_dirty = true;
    state_.changed.insert(live.part.worker().name());
  }
  // Most reports only show progress, from which nothing follows for other jobs.
  if (report.failures().empty() && !live.active.is_dirty) return absl::OkStatus();
  live.active.needs_notification = true;
  Reconcile(state_);
  return absl::OkStatus();
}

absl::Status WorkerRequests::StoreReport(const v1::ReportAttemptRequest& request) {
  ASSIGN_OR_RETURN(const LivePart before, FindPart(request.lease_id(), request.attempt_id()));
  // A coordinator that restarts commits the parts that it had stored, even those of a report whose
  // number it had not saved. When that report comes again, its shards are no longer the attempt's.
  const auto is_committed = [&](const v1::CheckpointPart& part) {
    return before.attempt.saved_step() > 0 &&
           part.checkpoint().step() <= before.attempt.saved_step();
  };
  std::optional<v1::Report> rest;
  if (std::ranges::any_of(request.report().parts(), is_committed)) {
    auto& parts = *rest.emplace(request.report()).mutable_parts();
    parts.erase(std::remove_if(parts.begin(), parts.end(), is_committed), parts.end());
  }
  const v1::Report& report = rest ? *rest : request.report();
  v1::Job job = before.active.job;
  const int run = before.attempt.run();
  if (report.has_ready()) job.mutable_runs(run)->mutable_spec()->set_steps(report.ready().steps());
  const bool ends_run = report.has_fingerprint() ||
                        (!report.metrics().empty() &&
                         report.metrics().rbegin()->step() == job.runs(run).spec().steps());
  absl::Status stored;
  absl::StatusOr<double> median = 0.0;
  bool shows_difference = false;
  state_.environment.WithoutLock([&] {
    stored = state_.stores.AddReport(
        {job, run, request.attempt_id(), request.lease_id(), request.sequence()}, report,
        &shows_difference);
    if (ends_run) median = state_.stores.results().MedianStepSeconds(job.id(), run);
  });
  RETURN_IF_ERROR(stored);
  RETURN_IF_ERROR(median.status());
  ASSIGN_OR_RETURN(const LivePart live, FindPart(request.lease_id(), request.attempt_id()));
  ApplyProgress(live.active, live.attempt, report);
  if (shows_difference || HasPassedFailedCandidate(job, live.active.job))
    RequestVerdicts(state_, live.active);
  if (ends_run) live.active.RunOf(live.attempt).set_median_step_seconds(*median);
  // The report's number is saved after its content, so that a crash between the two loses nothing.
  live.part.set_sequence(request.sequence());
  stored = state_.stores.jobs().SaveWith(live.active, SharedDatabase::WriteMode::kLazy,
                                         [](Database&) { return absl::OkStatus(); });
  if (!stored.ok()) live.part.set_sequence(request.sequence() - 1);
  if (!stored.ok() || report.parts().empty()) return stored;
  return CommitCheckpoints(state_, job.id(), request.attempt_id());
}

absl::StatusOr<WorkerRequests::AttemptFacts> WorkerRequests::FindAttempt(
    const std::string& lease_id, const std::string& attempt_id) {
  ASSIGN_OR_RETURN(const LivePart live, FindPart(lease_id, attempt_id));
  const v1::Probe& probe = live.active.RunOf(live.attempt).probe();
  return AttemptFacts{live.active.job.id(),
                      probe.has_start() ? probe.start().run() : live.attempt.run(),
                      live.attempt.start_step()};
}

absl::Status WorkerRequests::DeclareRootFiles(const v1::DeclareRootFilesRequest& request) {
  ASSIGN_OR_RETURN(const LivePart live, FindPart(request.lease_id(), request.attempt_id()));
  RootFiles& recorded = *live.active.job.mutable_root_files();
  const int before = recorded.size();
  RETURN_IF_ERROR(MergeRootFiles(request.files(), recorded));
  if (recorded.size() == before) return absl::OkStatus();
  state_.changed.insert(live.active.job.id());
  return state_.stores.jobs().Save(live.active);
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
