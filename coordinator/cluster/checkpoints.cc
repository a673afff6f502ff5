#include "coordinator/cluster/checkpoints.h"

#include "common/formats/manifest.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::Status Commit(ActiveJob& active, v1::AttemptRecord& attempt, v1::Checkpoint manifest,
                    JobStore& store, Premises& premises) {
  RETURN_IF_ERROR(CheckManifest(manifest));
  ASSIGN_OR_RETURN(const std::string folder, premises.Seal(attempt.id(), manifest));
  manifest.set_id(Path(folder).filename().string());

  ActiveJob next = active;
  v1::Run& run = next.RunOf(attempt);
  const int step = manifest.step();
  run.set_checkpoint_step(step);
  std::ranges::find(*next.record.mutable_attempts(), attempt.id(), &v1::AttemptRecord::id)
      ->set_saved_step(step);
  v1::Event& event = next.Note(v1::Event::CHECKPOINT_SAVED, absl::StrCat("of step ", step), &run);
  event.set_step(step);
  v1::CheckpointSummary summary;
  summary.set_step(step);
  summary.set_size_bytes(TensorBytes(manifest));
  summary.set_attempt(run.attempts());
  *summary.mutable_mesh() = run.mesh();
  *summary.mutable_create_time() = event.time();

  const absl::StatusOr<JobStore::Garbage> garbage = store.Commit(
      next, attempt.run(), {std::move(manifest), summary, folder}, CheckpointsToKeep(run.spec()));
  if (!garbage.ok()) {
    premises.EraseSealed(folder);
    return garbage.status();
  }
  Erase(*garbage, premises);
  active.events.clear();
  active.RunOf(attempt).set_checkpoint_step(step);
  attempt.set_saved_step(step);
  return absl::OkStatus();
}

}  // namespace

absl::Status CommitCheckpoints(ActiveJob& active, v1::AttemptRecord& attempt, JobStore& store,
                               Premises& premises) {
  const int ranks = RankCount(active.RunOf(attempt).mesh());
  while (true) {
    ASSIGN_OR_RETURN(auto whole, store.WholeCheckpoint(active.job.id(), attempt.run(), ranks));
    if (!whole) return absl::OkStatus();
    const std::string context = absl::StrCat("cannot save the checkpoint of step ", whole->step());
    RETURN_IF_ERROR(Within(context, Commit(active, attempt, *std::move(whole), store, premises)));
  }
}

absl::Status SetAsideCheckpoint(ActiveJob& active, const v1::AttemptRecord& attempt,
                                JobStore& store) {
  const std::string& id = active.job.id();
  ASSIGN_OR_RETURN(auto saved, store.GetCheckpoint(id, attempt.run(), attempt.start_step()));
  if (!saved) return absl::DataLossError(attempt.failure().text());
  saved->summary.set_damage(attempt.failure().text());
  RETURN_IF_ERROR(store.MarkDamaged(id, attempt.run(), saved->summary));
  ASSIGN_OR_RETURN(const int earlier, store.CheckpointStep(id, attempt.run()));
  v1::Run& run = active.RunOf(attempt);
  run.set_checkpoint_step(earlier);
  const std::string text =
      absl::StrCat("the checkpoint of step ", attempt.start_step(), " is damaged, so run ",
                   run.name(), " falls back to step ", earlier);
  active.Note(v1::Event::CHECKPOINT_DAMAGED, text, &run);
  constexpr int kMostWarnings = 300;
  if (active.job.warnings_size() < kMostWarnings) active.job.add_warnings(text);
  return absl::OkStatus();
}

absl::Status CheckResumable(const v1::Job& job, JobStore& store) {
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    if (run.state() != v1::QUEUED || run.spec().precision() != v1::JobSpec::FP16) continue;
    ASSIGN_OR_RETURN(const auto saved, store.GetCheckpoint(job.id(), index, std::nullopt));
    if (!saved || saved->manifest.has_scaler()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("run ", run.name(), " was saved by a release that did not keep fp16's loss ",
                     "scale; export it, and start a job from those weights"));
  }
  return absl::OkStatus();
}

void Erase(const JobStore::Garbage& garbage, Premises& premises) {
  for (const std::string& digest : garbage.inputs) premises.EraseInput(digest);
  for (const std::string& folder : garbage.folders) premises.EraseSealed(folder);
}

absl::StatusOr<bool> CompleteRun(ActiveJob& active, const v1::AttemptRecord& attempt,
                                 JobStore& store) {
  v1::Run& run = active.RunOf(attempt);
  // Once the last checkpoint is committed, it no longer matters how the ranks ended.
  const bool is_done = SavesCheckpoints(run) ? attempt.saved_step() == run.spec().steps()
                                             : run.step() == run.spec().steps() &&
                                                   !attempt.has_failure() && !active.stopping();
  if (!attempt.ready() || !is_done) return false;
  ASSIGN_OR_RETURN(const double median, store.MedianStepSeconds(active.job.id(), attempt.run()));
  run.set_median_step_seconds(median);
  run.set_state(v1::SUCCEEDED);
  active.Note(
      v1::Event::ATTEMPT_SUCCEEDED,
      run.fingerprint().empty() ? "the trace was read" : "with fingerprint " + run.fingerprint(),
      &run);
  return true;
}

}  // namespace lockstep
