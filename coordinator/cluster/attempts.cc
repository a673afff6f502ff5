#include "coordinator/cluster/attempts.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/log.h"
#include "common/spec/failure.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/cluster/checkpoints.h"
#include "coordinator/cluster/judging.h"
#include "coordinator/cluster/quarantine.h"
#include "coordinator/cluster/recovery.h"
#include "coordinator/cluster/transitions.h"

namespace lockstep {
namespace {

// Enters the job in the leases of the attempt's workers, where LivePartsOf looks for it.
void IndexByLease(LeaseTable& leases, const ActiveJob& active, const v1::AttemptRecord& attempt) {
  for (const v1::AttemptRecord::Part& part : attempt.parts()) {
    if (!part.released()) leases.At(part.lease_id()).jobs.insert(active.job.id());
  }
}

// Returns the step of the checkpoint from which the run's next attempt starts, or 0. A replay whose
// checkpoint is gone or damaged starts from step 0.
absl::StatusOr<int> StepToRestore(const v1::Job& job, int run, CheckpointStore& checkpoints) {
  const v1::Probe& probe = job.runs(run).probe();
  if (!probe.has_start()) return checkpoints.NewestStep(job.id(), run);
  const int wanted = probe.start().step();
  ASSIGN_OR_RETURN(const int found,
                   checkpoints.NewestStep(job.id(), probe.start().run(), wanted + 1));
  return found == wanted || !probe.single_steps().empty() ? wanted : 0;
}

// If an attempt that has ended did all of its run's work, marks the run SUCCEEDED and returns true.
bool CompleteRun(ActiveJob& active, const v1::AttemptRecord& attempt) {
  v1::Run& run = active.RunOf(attempt);
  // Once the last checkpoint is committed, it does not matter how the ranks ended. But a crash may
  // have kept a report's parts and lost its fingerprint, which the next attempt then gives.
  const bool is_done =
      SavesCheckpoints(run)
          ? attempt.saved_step() == run.spec().steps() && !run.fingerprint().empty()
          : run.step() == run.spec().steps() && !attempt.has_failure() && !active.stopping();
  if (!attempt.ready() || !is_done) return false;
  run.set_state(v1::SUCCEEDED);
  active.AddEvent(
      v1::Event::ATTEMPT_SUCCEEDED,
      run.fingerprint().empty() ? "the trace was read" : "with fingerprint " + run.fingerprint(),
      &run);
  return true;
}

void ClearFaultsOfSlots(ClusterState& state, const v1::AttemptRecord& attempt) {
  for (const v1::AttemptRecord::Part& part : attempt.parts()) {
    for (const auto& rank : part.ranks())
      ClearSlotFaults(state.workers, part.worker().name(), rank.slot());
  }
}

// Counts an attempt's failure against the slot of the rank to which it happened.
void CountFailureAgainstSlot(ClusterState& state, ActiveJob& active,
                             const v1::AttemptRecord& attempt) {
  const v1::Failure& failure = attempt.failure();
  const auto [part, slot] = LocateRank(attempt, failure.rank());
  if (!failure.has_rank() || part == nullptr) return;
  const std::string& worker = part->worker().name();
  const bool is_suspect =
      failure.kind() == v1::Failure::CRASH || failure.kind() == v1::Failure::STALL;
  std::optional<std::string> quarantine;
  if (failure.kind() == v1::Failure::WRONG_RESULT) {
    quarantine = QuarantineUntilUncordoned(state.workers, worker, slot, state.now.date);
  } else if (is_suspect && active.job.worker().empty()) {
    // A job that is confined to one worker has no other slots, so suspicion is not enough there.
    quarantine = CountSlotFault(state.workers, worker, slot, state.now.date);
  }
  if (quarantine) active.AddEvent(v1::Event::SLOT_QUARANTINED, *quarantine, &active.RunOf(attempt));
}

}  // namespace

std::vector<LivePart> LivePartsOf(ClusterState& state, Lease& lease) {
  std::vector<LivePart> parts;
  // The jobs that turn out to have no part on this worker leave its index.
  std::erase_if(lease.jobs, [&](const std::string& id) {
    ActiveJob* active = state.queue.Find(id);
    if (active == nullptr) return true;
    const size_t before = parts.size();
    for (v1::AttemptRecord& attempt : *active->record.mutable_attempts()) {
      for (v1::AttemptRecord::Part& part : *attempt.mutable_parts()) {
        if (!part.released() && part.lease_id() == lease.id)
          parts.push_back({*active, attempt, part});
      }
    }
    return parts.size() == before;
  });
  return parts;
}

bool AreAllPartsReleased(const v1::AttemptRecord& attempt) {
  return std::ranges::all_of(attempt.parts(), &v1::AttemptRecord::Part::released);
}

absl::Status StartAttempt(ClusterState& state, ActiveJob& active, int run, const Dispatch& dispatch,
                          std::span<const WorkerView> workers) {
  const std::string& job_id = active.job.id();
  ASSIGN_OR_RETURN(const int restored, StepToRestore(active.job, run, state.stores.checkpoints()));
  // A probe of single steps takes only the state from its checkpoint, and not the step's number.
  const int step = active.job.runs(run).probe().single_steps().empty() ? restored : 0;
  ASSIGN_OR_RETURN(const auto metrics,
                   state.stores.results().ListMetrics(job_id, run, step - 1, 1));
  const std::string id = "a-" + state.environment.NewId();
  RETURN_IF_ERROR(state.environment.OpenAttempt(id));

  ActiveJob next = active;
  AddAttempt(next, run, id, step, dispatch, workers);
  next.record.mutable_attempts()->rbegin()->set_start_step(restored);
  v1::Run& started = *next.job.mutable_runs(run);
  started.clear_latest();
  if (restored == 0 && started.has_probe()) started.mutable_probe()->clear_start();
  // A fork has no metrics of the step at which it began.
  if (step > 0 && !metrics.items.empty() && metrics.items[0].step() == step)
    *started.mutable_latest() = metrics.items[0];
  if (absl::Status stored = state.stores.RewindRun(next, run, id, step); !stored.ok()) {
    state.environment.CloseAttempt(id);
    return stored;
  }
  active = std::move(next);
  active.needs_notification = true;
  IndexByLease(state.leases, active, *active.record.attempts().rbegin());
  return absl::OkStatus();
}

void AdoptAttempt(ClusterState& state, ActiveJob& active, v1::AttemptRecord& attempt) {
  const auto abort = [&](std::string_view cause) {
    AbortAttempt(active, attempt, Interruption(cause));
  };
  absl::Status status = state.environment.OpenAttempt(attempt.id());
  if (status.ok()) status = CommitCheckpoints(state, active.job.id(), attempt.id());
  if (!status.ok()) abort(status.message());
  // Ranks on several workers meet in the coordinator's rendezvous, which was lost with it.
  const bool was_meeting = !attempt.ready() && attempt.parts_size() > 1;
  if (!state.options.adopts || was_meeting) abort("the coordinator stopped");
  for (v1::AttemptRecord::Part& part : *attempt.mutable_parts()) {
    const Lease* known = state.leases.FindByName(part.worker().name());
    if (part.released() || (known != nullptr && known->id == part.lease_id())) continue;
    if (state.options.adopts && known == nullptr) {
      state.leases.Restore(part.lease_id(), part.worker(), state.now.steady);
    } else {
      abort("the coordinator stopped");
      part.set_released(true);
    }
  }
  IndexByLease(state.leases, active, attempt);
}

void RecordFailure(ClusterState& state, const LivePart& live, v1::Failure failure) {
  const v1::Failure::Kind kind = failure.kind();
  const auto is_excused = [&](const v1::AttemptRecord::Part& part) {
    return !part.released() && state.now.steady <= state.leases.At(part.lease_id()).excused_until;
  };
  if (std::ranges::any_of(live.attempt.parts(), is_excused) &&
      (kind == v1::Failure::LOST_WORKER || kind == v1::Failure::LOST_TOUCH)) {
    failure = Interruption("the coordinator was away, and " + failure.text());
  }
  AbortAttempt(live.active, live.attempt, failure);
}

void DropWorker(ClusterState& state, Lease& lease, std::string_view how) {
  const std::string& name = lease.worker.name();
  LogEvent("worker_left", how, {{"worker", name}});
  state.changed.insert(name);
  for (const LivePart& live : LivePartsOf(state, lease)) {
    std::vector<int> ranks;
    for (const v1::Assignment::Rank& rank : live.part.ranks()) ranks.push_back(rank.rank());
    const std::string cause = absl::StrCat("worker ", name, " ", how, ", and with it went rank ",
                                           absl::StrJoin(ranks, ", rank "));
    RecordFailure(state, live, MakeFailure(v1::Failure::LOST_WORKER, cause));
    live.part.set_released(true);
    live.active.is_dirty = true;
  }
  state.leases.End(lease);
}

void DropWorkersThatCannotKill(ClusterState& state) {
  // A worker that needs longer has a device that hangs.
  const absl::Duration limit = 12 * state.options.lease;
  const absl::Time now = state.now.steady;
  for (ActiveJob& active : state.queue.jobs()) {
    for (const v1::AttemptRecord& attempt : active.record.attempts()) {
      if (!active.stopping() && !attempt.has_failure()) continue;
      const absl::Time since = state.killing_since.try_emplace(attempt.id(), now).first->second;
      if (now - since < limit) continue;
      for (const v1::AttemptRecord::Part& part : attempt.parts()) {
        if (!part.released())
          DropWorker(state, state.leases.At(part.lease_id()), "cannot kill its ranks");
      }
    }
  }
}

void EndAttempt(ClusterState& state, ActiveJob& active, v1::AttemptRecord attempt) {
  state.killing_since.erase(attempt.id());
  const bool has_succeeded = CompleteRun(active, attempt);
  absl::Status status;
  if (!has_succeeded) {
    if (attempt.failure().kind() == v1::Failure::STALL)
      *attempt.mutable_failure() = ExplainStall(attempt);
    RetryOrFail(active, attempt);
    if (attempt.failure().kind() == v1::Failure::DAMAGED_CHECKPOINT)
      status = FallBackFromDamagedCheckpoint(active, attempt, state.stores.checkpoints());
  }
  if (!status.ok()) FailRun(active, attempt.run(), status.message());
  if (has_succeeded) {
    ClearFaultsOfSlots(state, attempt);
  } else {
    CountFailureAgainstSlot(state, active, attempt);
  }
  RequestVerdicts(state, active);
  // If the coordinator died after closing the attempt and before saving its end, it would adopt an
  // attempt that has lost its shards. Reconcile repeats a save that fails.
  state.stores.jobs().Save(active).IgnoreError();
  active.needs_notification = true;
  state.environment.CloseAttempt(attempt.id());
}

}  // namespace lockstep
