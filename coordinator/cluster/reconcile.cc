// What the cluster does after each change: it ends attempts, and places and moves runs.
#include <algorithm>

#include "absl/log/log.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "coordinator/cluster/checkpoints.h"
#include "coordinator/cluster/cluster.h"
#include "coordinator/cluster/recovery.h"
#include "coordinator/cluster/scheduler.h"
#include "coordinator/verdict/verdicts.h"

namespace lockstep {

void Cluster::Advance() {
  for (ActiveJob& active : jobs_) {
    auto& attempts = *active.record.mutable_attempts();
    for (auto next = attempts.begin(); next != attempts.end();) {
      if (!std::ranges::all_of(next->parts(), &v1::AttemptRecord::Part::released)) {
        ++next;
        continue;
      }
      v1::AttemptRecord ended = std::move(*next);
      next = attempts.erase(next);
      EndAttempt(active, std::move(ended));
    }
    FailIfStranded(active);
  }
  LeaveDrainingWorkers();
  PlaceRuns();
  // What cannot be stored stays in memory, where watchers see it, until it can.
  jobs_.remove_if([&](ActiveJob& active) {
    active.FinishIfDone();
    if (std::exchange(active.has_news, false) || active.is_dirty) {
      news_.insert(active.job.id());
      for (const v1::AttemptRecord& attempt : active.record.attempts()) {
        for (const auto& part : attempt.parts()) news_.insert(part.worker().name());
      }
    }
    const absl::Status stored = active.is_dirty ? store_.Update(active) : absl::OkStatus();
    LOG_IF_EVERY_N_SEC(ERROR, !stored.ok(), 10) << stored.message();
    return IsFinal(active.job.state()) && stored.ok() && jobs_by_id_.erase(active.job.id()) > 0;
  });
}

void Cluster::EndAttempt(ActiveJob& active, v1::AttemptRecord attempt) {
  premises_.CloseAttempt(attempt.id());
  dying_.erase(attempt.id());
  const absl::StatusOr<bool> succeeded = CompleteRun(active, attempt, store_);
  absl::Status status = succeeded.status();
  if (status.ok() && !*succeeded) {
    if (attempt.failure().kind() == v1::Failure::STALL)
      *attempt.mutable_failure() = ExplainStall(attempt);
    active.Retry(attempt);
    if (attempt.failure().kind() == v1::Failure::DAMAGED_CHECKPOINT)
      status = SetAsideCheckpoint(active, attempt, store_);
  }
  if (!status.ok()) active.Fail(attempt.run(), status.message());
  JudgeSlots(active, attempt, succeeded.value_or(false));
  SeekVerdicts(active);
}

void Cluster::SeekVerdicts(ActiveJob& active) {
  const absl::Status status = Inquire(active, store_);
  if (status.ok()) return;
  active.job.set_error(absl::StrCat("cannot give a verdict: ", status.message()));
  active.is_dirty = true;
}

void Cluster::JudgeSlots(ActiveJob& active, const v1::AttemptRecord& attempt, bool succeeded) {
  if (succeeded) {
    for (const v1::AttemptRecord::Part& part : attempt.parts()) {
      for (const auto& rank : part.ranks()) roster_.Acquit(part.worker().name(), rank.slot());
    }
    return;
  }
  const v1::Failure& failure = attempt.failure();
  const bool is_fault =
      failure.kind() == v1::Failure::CRASH || failure.kind() == v1::Failure::STALL;
  const auto [part, slot] = PlaceOf(attempt, failure.rank());
  const bool is_wrong = failure.kind() == v1::Failure::WRONG_RESULT;
  // A confined job has no other slots to go to, so mere suspicion is not enough there.
  if (!failure.has_rank() || part == nullptr ||
      !(is_wrong || (is_fault && active.job.worker().empty())))
    return;
  const std::string sentence = is_wrong ? roster_.Condemn(part->worker().name(), slot, now_.date)
                                        : roster_.Strike(part->worker().name(), slot, now_.date);
  if (!sentence.empty()) active.Note(v1::Event::SLOT_QUARANTINED, sentence, &active.RunOf(attempt));
}

void Cluster::FailIfStranded(ActiveJob& active) {
  const v1::Job& job = active.job;
  if (job.worker().empty() || now_.steady <= grace_end_) return;
  const Roster::Member* member = roster_.Named(job.worker());
  const int withheld =
      member == nullptr ? 0 : roster_.Describe(*member, now_.date).quarantined_slots_size();
  for (int index = 0; index < job.runs_size(); ++index) {
    v1::Run& run = *active.job.mutable_runs(index);
    if (run.state() != v1::QUEUED || (member != nullptr && withheld == 0)) continue;
    // No other worker will come, so it goes on with the slots that are left.
    if (member != nullptr && run.interruption().empty())
      run.set_interruption("a slot is in quarantine");
    if (member != nullptr && FewestRanks(run) <= member->worker.slots() - withheld) continue;
    active.Fail(index, absl::StrCat(run.interruption(), run.interruption().empty() ? "" : "; ",
                                    "the job's worker ",
                                    member == nullptr ? "is gone" : "has too few sound slots",
                                    ", but the job can be resumed"));
    SeekVerdicts(active);
  }
}

std::vector<WorkerView> Cluster::Views() {
  std::vector<WorkerView> views;
  for (const auto& [name, member] : roster_.members()) {
    if (member.stream == 0 || member.removed) continue;
    WorkerView& view =
        views.emplace_back(WorkerView{roster_.Describe(member, now_.date), {}, member.lease});
    if (view.worker.draining() || view.worker.cordoned()) continue;
    for (int slot = 0; slot < view.worker.slots(); ++slot) {
      if (std::ranges::count(view.worker.quarantined_slots(), slot) == 0)
        view.free_slots.push_back(slot);
    }
  }
  return views;
}

void Cluster::PlaceRuns() {
  if (!WantsSlots(jobs_)) return;
  const auto start = [&](ActiveJob& active, int index, const Dispatch& dispatch,
                         std::span<const WorkerView> views) {
    absl::Status started = StartAttempt(active, index, dispatch, views);
    // Whoever confined the job waits for it, and should hear of a full disk at once.
    if (!started.ok() && !active.job.worker().empty()) {
      active.Fail(index, started.message());
      SeekVerdicts(active);
    }
    return started;
  };
  Schedule(jobs_, Views(), teams_.all(), start);
}

absl::Status Cluster::StartAttempt(ActiveJob& active, int index, const Dispatch& dispatch,
                                   std::span<const WorkerView> views) {
  const std::string& job_id = active.job.id();
  ASSIGN_OR_RETURN(const int step, store_.CheckpointStep(job_id, index));
  ASSIGN_OR_RETURN(const auto page, store_.ListMetrics(job_id, index, step - 1, 1));
  const std::string id = "a-" + premises_.NewId();
  RETURN_IF_ERROR(premises_.OpenAttempt(id));
  ActiveJob next = active;
  BeginAttempt(next, index, id, step, dispatch, views);
  v1::Run& run = *next.job.mutable_runs(index);
  run.clear_latest();
  if (step > 0 && !page.items.empty()) *run.mutable_latest() = page.items[0];
  const absl::Status stored = store_.Rewind(next, index, step);
  if (stored.ok()) {
    active = std::move(next);
    active.has_news = true;
    Engage(active, *active.record.attempts().rbegin());
  } else {
    premises_.CloseAttempt(id);
  }
  return stored;
}

void Cluster::LeaveDrainingWorkers() {
  for (ActiveJob& active : jobs_) {
    for (v1::AttemptRecord& attempt : *active.record.mutable_attempts()) {
      for (const v1::AttemptRecord::Part& part : attempt.parts()) {
        if (!part.released() && roster_.IsDraining(**roster_.Holder(part.lease_id())))
          active.Pause(attempt, absl::StrCat("worker ", part.worker().name(), " is being drained"));
      }
    }
  }
}

}  // namespace lockstep
