#include "coordinator/cluster/checkpoints.h"

#include <cmath>

#include "common/formats/manifest.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "coordinator/cluster/judging.h"

namespace lockstep {
namespace {

std::pair<ActiveJob*, v1::AttemptRecord*> FindAttempt(ClusterState& state,
                                                      const std::string& job_id,
                                                      const std::string& attempt_id) {
  ActiveJob* active = state.queue.Find(job_id);
  if (active == nullptr) return {};
  auto& attempts = *active->record.mutable_attempts();
  const auto found = std::ranges::find(attempts, attempt_id, &v1::AttemptRecord::id);
  return {active, found == attempts.end() ? nullptr : &*found};
}

std::string SavingText(int step) {
  return absl::StrCat("cannot save the checkpoint of step ", step);
}

// Seals the earliest checkpoint for which all `ranks` have reported their parts, if there is one.
absl::StatusOr<std::optional<SavedCheckpoint>> SealNext(CheckpointStore& checkpoints,
                                                        ClusterEnvironment& environment,
                                                        const std::string& job_id,
                                                        const std::string& attempt_id, int run,
                                                        int ranks) {
  ASSIGN_OR_RETURN(auto merged, checkpoints.MergeCompleteParts(job_id, run, ranks));
  if (!merged) return std::nullopt;
  SavedCheckpoint saved = {*std::move(merged), {}, ""};
  const std::string context = SavingText(saved.manifest.step());
  RETURN_IF_ERROR(Within(context, CheckManifest(saved.manifest)));
  ASSIGN_OR_RETURN(saved.folder, Within(context, environment.Seal(attempt_id, saved.manifest)));
  saved.manifest.set_id(Path(saved.folder).filename().string());
  saved.summary.set_step(saved.manifest.step());
  saved.summary.set_size_bytes(TensorBytes(saved.manifest));
  if (saved.manifest.has_val_loss()) saved.summary.set_val_loss(saved.manifest.val_loss());
  return saved;
}

absl::Status Commit(ClusterState& state, ActiveJob& active, v1::AttemptRecord& attempt,
                    SavedCheckpoint& saved) {
  // The job in memory changes only once the commit has succeeded.
  ActiveJob next = active;
  const int step = saved.manifest.step();
  const auto advance = [&](ActiveJob& job) {
    v1::Run& run = job.RunOf(attempt);
    run.set_checkpoint_step(step);
    ConsiderForBest(saved.summary, run);
    std::ranges::find(*job.record.mutable_attempts(), attempt.id(), &v1::AttemptRecord::id)
        ->set_saved_step(step);
    // Saving a step again after a fall back is no progress, or a run could go round for ever.
    int& furthest = (*job.record.mutable_furthest_steps())[attempt.run()];
    if (step > furthest) run.clear_failed_attempts();
    furthest = std::max(furthest, step);
  };
  advance(next);
  const v1::Run& run = next.RunOf(attempt);
  // A run that only saves its last step again has not validated it again.
  if (run.has_best_step() && run.best_step() == step)
    saved.summary.set_val_loss(run.best_val_loss());
  v1::Event& event =
      next.AddEvent(v1::Event::CHECKPOINT_SAVED, absl::StrCat("of step ", step), &run);
  event.set_step(step);
  saved.summary.set_attempt(run.attempts());
  *saved.summary.mutable_mesh() = run.mesh();
  *saved.summary.mutable_create_time() = event.time();
  ASSIGN_OR_RETURN(
      const UnusedFiles unused,
      state.stores.CommitCheckpoint(next, attempt.run(), saved, CheckpointsToKeep(run.spec())));
  for (const std::string& folder : unused.sealed_folders) state.environment.EraseSealed(folder);
  active.events.clear();
  advance(active);
  RequestVerdicts(state, active);
  return absl::OkStatus();
}

absl::Status ChooseBestAgain(const std::string& job_id, int index, CheckpointStore& checkpoints,
                             v1::Run& run) {
  run.clear_best_step();
  run.clear_best_val_loss();
  ListPage<v1::CheckpointSummary> page;
  do {
    ASSIGN_OR_RETURN(page, checkpoints.List(job_id, index, page.cursor, 1000));
    for (const v1::CheckpointSummary& saved : page.items) ConsiderForBest(saved, run);
  } while (page.more);
  return absl::OkStatus();
}

std::string NoStartText(const v1::Run& run) {
  return absl::StrCat("run ", run.name(), " has no sound checkpoint left, and a fork cannot start ",
                      "from step 0; fork another checkpoint of its parent");
}

}  // namespace

void ConsiderForBest(const v1::CheckpointSummary& saved, v1::Run& run) {
  if (!run.spec().checkpoint().keep_best() || !saved.damage().empty() || !saved.has_val_loss() ||
      !std::isfinite(saved.val_loss()) ||
      (run.has_best_step() && saved.val_loss() >= run.best_val_loss()))
    return;
  run.set_best_step(saved.step());
  run.set_best_val_loss(saved.val_loss());
}

absl::Status CommitCheckpoints(ClusterState& state, const std::string& job_id,
                               const std::string& attempt_id) {
  auto [active, attempt] = FindAttempt(state, job_id, attempt_id);
  const int run = attempt->run();
  const int ranks = RankCount(active->RunOf(*attempt).mesh());
  while (true) {
    absl::StatusOr<std::optional<SavedCheckpoint>> sealed;
    state.environment.WithoutLock([&] {
      sealed =
          SealNext(state.stores.checkpoints(), state.environment, job_id, attempt_id, run, ranks);
    });
    if (!sealed.ok() || !sealed->has_value()) return sealed.status();
    SavedCheckpoint& saved = **sealed;
    std::tie(active, attempt) = FindAttempt(state, job_id, attempt_id);
    const absl::Status committed = attempt == nullptr ? absl::AbortedError("the attempt is over")
                                                      : Commit(state, *active, *attempt, saved);
    if (committed.ok()) continue;
    state.environment.EraseSealed(saved.folder);
    return Within(SavingText(saved.manifest.step()), committed);
  }
}

absl::Status FallBackFromDamagedCheckpoint(ActiveJob& active, const v1::AttemptRecord& attempt,
                                           CheckpointStore& checkpoints) {
  const std::string& id = active.job.id();
  if (v1::Run& probe = active.RunOf(attempt); probe.has_probe()) {
    if (!probe.probe().single_steps().empty()) return absl::DataLossError(attempt.failure().text());
    probe.mutable_probe()->clear_start();
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(auto page, checkpoints.List(id, attempt.run(), attempt.start_step() - 1, 1));
  if (page.items.empty() || page.items[0].step() != attempt.start_step())
    return absl::DataLossError(attempt.failure().text());
  page.items[0].set_damage(attempt.failure().text());
  RETURN_IF_ERROR(checkpoints.MarkDamaged(id, attempt.run(), page.items[0]));
  ASSIGN_OR_RETURN(const int earlier, checkpoints.NewestStep(id, attempt.run()));
  v1::Run& run = active.RunOf(attempt);
  run.set_checkpoint_step(earlier);
  if (run.best_step() == attempt.start_step())
    RETURN_IF_ERROR(ChooseBestAgain(id, attempt.run(), checkpoints, run));
  if (earlier == 0 && active.job.has_origin())
    return absl::DataLossError(absl::StrCat(attempt.failure().text(), "; ", NoStartText(run)));
  const std::string text =
      absl::StrCat("the checkpoint of step ", attempt.start_step(), " is damaged, so run ",
                   run.name(), " falls back to step ", earlier);
  active.AddEvent(v1::Event::CHECKPOINT_DAMAGED, text, &run);
  constexpr int kMostWarnings = 300;
  if (active.job.warnings_size() < kMostWarnings) active.job.add_warnings(text);
  return absl::OkStatus();
}

absl::Status CheckResumable(const v1::Job& job, CheckpointStore& checkpoints) {
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    if (job.has_origin() && run.checkpoint_step() == 0)
      return absl::FailedPreconditionError(NoStartText(run));
    if (run.spec().precision() != v1::JobSpec::FP16) continue;
    ASSIGN_OR_RETURN(const auto saved, checkpoints.Get(job.id(), index, std::nullopt));
    if (!saved || saved->manifest.has_scaler()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("run ", run.name(), " was saved by a release that did not keep fp16's loss ",
                     "scale; export it, and start a job from those weights"));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
