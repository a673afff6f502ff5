#include "coordinator/cluster/reconcile.h"

#include <utility>

#include "absl/log/log.h"
#include "common/spec/job_state.h"
#include "coordinator/cluster/attempts.h"
#include "coordinator/cluster/judging.h"
#include "coordinator/cluster/recovery.h"
#include "coordinator/cluster/scheduler.h"
#include "coordinator/cluster/transitions.h"

namespace lockstep {
namespace {

void EndReleasedAttempts(ClusterState& state, ActiveJob& active) {
  auto& attempts = *active.record.mutable_attempts();
  for (auto next = attempts.begin(); next != attempts.end();) {
    if (!AreAllPartsReleased(*next)) {
      ++next;
      continue;
    }
    v1::AttemptRecord ended = std::move(*next);
    next = attempts.erase(next);
    EndAttempt(state, active, std::move(ended));
  }
}

// A job that is confined to one worker cannot wait for another. This fails its queued runs if that
// worker is gone, or has too few slots outside quarantine.
void FailIfStranded(ClusterState& state, ActiveJob& active) {
  const v1::Job& job = active.job;
  if (job.worker().empty() || state.now.steady <= state.reconnect_deadline) return;
  const Lease* lease = state.leases.FindByName(job.worker());
  const bool is_gone = lease == nullptr;
  const int quarantined = is_gone ? 0 : state.DescribeWorker(*lease).quarantined_slots_size();
  if (!is_gone && quarantined == 0) return;
  for (int index = 0; index < job.runs_size(); ++index) {
    v1::Run& run = *active.job.mutable_runs(index);
    if (run.state() != v1::QUEUED) continue;
    if (!is_gone) {
      // Only an interrupted run may shrink to the slots that are left.
      if (run.interruption().empty()) run.set_interruption("a slot is in quarantine");
      if (FewestRanks(run) <= lease->worker.slots() - quarantined) continue;
    }
    FailRun(active, index,
            absl::StrCat(run.interruption(), run.interruption().empty() ? "" : "; ",
                         "the job's worker ", is_gone ? "is gone" : "has too few sound slots",
                         ", but the job can be resumed"));
    RequestVerdicts(state, active);
  }
}

void PauseRunsOnDrainingWorkers(ClusterState& state, ActiveJob& active) {
  for (v1::AttemptRecord& attempt : *active.record.mutable_attempts()) {
    for (const v1::AttemptRecord::Part& part : attempt.parts()) {
      if (!part.released() && state.IsDraining(state.leases.At(part.lease_id())))
        PauseAttempt(active, attempt, "worker " + part.worker().name() + " is being drained");
    }
  }
}

void ScheduleRuns(ClusterState& state) {
  if (!WantsSlots(state.queue.jobs())) return;
  const auto start = [&](ActiveJob& active, int run, const Dispatch& dispatch,
                         std::span<const WorkerView> workers) {
    absl::Status started = StartAttempt(state, active, run, dispatch, workers);
    // The user who confined a job to a worker is waiting for it, and should hear at once of an
    // error such as a full disk. Other jobs stay queued.
    if (!started.ok() && !active.job.worker().empty()) {
      FailRun(active, run, started.message());
      RequestVerdicts(state, active);
    }
    return started;
  };
  Schedule(state.queue.jobs(), state.ConnectedWorkers(), state.teams.all(), start);
}

void NotifyAndSave(ClusterState& state, ActiveJob& active) {
  if (std::exchange(active.needs_notification, false) || active.is_dirty) {
    state.changed.insert(active.job.id());
    for (const v1::AttemptRecord& attempt : active.record.attempts()) {
      for (const auto& part : attempt.parts()) state.changed.insert(part.worker().name());
    }
  }
  const absl::Status saved = active.is_dirty ? state.stores.jobs().Save(active) : absl::OkStatus();
  LOG_IF_EVERY_N_SEC(ERROR, !saved.ok(), 10) << saved.message();
}

}  // namespace

void Reconcile(ClusterState& state) {
  for (ActiveJob& active : state.queue.jobs()) {
    EndReleasedAttempts(state, active);
    StopUnneededRuns(active);
    FailIfStranded(state, active);
  }
  const auto is_draining = [&](const auto& entry) { return state.IsDraining(entry.second); };
  if (std::ranges::any_of(state.leases.by_name(), is_draining)) {
    for (ActiveJob& active : state.queue.jobs()) PauseRunsOnDrainingWorkers(state, active);
  }
  ScheduleRuns(state);
  for (ActiveJob& active : state.queue.jobs()) {
    FinishIfDone(active);
    NotifyAndSave(state, active);
  }
  state.queue.RemoveIf(
      [](const ActiveJob& active) { return IsFinal(active.job.state()) && !active.is_dirty; });
}

}  // namespace lockstep
