#include "coordinator/cluster/checkpoints.h"

#include "common/formats/manifest.h"
#include "common/spec/run_spec.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::Status SealAndCommit(ActiveJob& active, v1::AttemptRecord& attempt, v1::Checkpoint manifest,
                           Stores& stores, ClusterEnvironment& environment) {
  RETURN_IF_ERROR(CheckManifest(manifest));
  ASSIGN_OR_RETURN(const std::string folder, environment.Seal(attempt.id(), manifest));
  manifest.set_id(Path(folder).filename().string());

  // The job in memory changes only once the commit has succeeded.
  ActiveJob next = active;
  v1::Run& run = next.RunOf(attempt);
  const int step = manifest.step();
  run.set_checkpoint_step(step);
  std::ranges::find(*next.record.mutable_attempts(), attempt.id(), &v1::AttemptRecord::id)
      ->set_saved_step(step);
  v1::Event& event =
      next.AddEvent(v1::Event::CHECKPOINT_SAVED, absl::StrCat("of step ", step), &run);
  event.set_step(step);
  v1::CheckpointSummary summary;
  summary.set_step(step);
  summary.set_size_bytes(TensorBytes(manifest));
  summary.set_attempt(run.attempts());
  *summary.mutable_mesh() = run.mesh();
  *summary.mutable_create_time() = event.time();

  const absl::StatusOr<UnusedFiles> unused = stores.CommitCheckpoint(
      next, attempt.run(), {std::move(manifest), summary, folder}, CheckpointsToKeep(run.spec()));
  if (!unused.ok()) {
    environment.EraseSealed(folder);
    return unused.status();
  }
  EraseFiles(*unused, environment);
  active.events.clear();
  active.RunOf(attempt).set_checkpoint_step(step);
  attempt.set_saved_step(step);
  return absl::OkStatus();
}

}  // namespace

absl::Status CommitCheckpoints(ActiveJob& active, v1::AttemptRecord& attempt, Stores& stores,
                               ClusterEnvironment& environment) {
  const int ranks = RankCount(active.RunOf(attempt).mesh());
  while (true) {
    ASSIGN_OR_RETURN(auto merged, stores.checkpoints().MergeCompleteParts(active.job.id(),
                                                                          attempt.run(), ranks));
    if (!merged) return absl::OkStatus();
    const std::string context = absl::StrCat("cannot save the checkpoint of step ", merged->step());
    RETURN_IF_ERROR(
        Within(context, SealAndCommit(active, attempt, *std::move(merged), stores, environment)));
  }
}

absl::Status FallBackFromDamagedCheckpoint(ActiveJob& active, const v1::AttemptRecord& attempt,
                                           CheckpointStore& checkpoints) {
  const std::string& id = active.job.id();
  ASSIGN_OR_RETURN(auto saved, checkpoints.Get(id, attempt.run(), attempt.start_step()));
  if (!saved) return absl::DataLossError(attempt.failure().text());
  saved->summary.set_damage(attempt.failure().text());
  RETURN_IF_ERROR(checkpoints.MarkDamaged(id, attempt.run(), saved->summary));
  ASSIGN_OR_RETURN(const int earlier, checkpoints.NewestStep(id, attempt.run()));
  v1::Run& run = active.RunOf(attempt);
  run.set_checkpoint_step(earlier);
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
    if (run.state() != v1::QUEUED || run.spec().precision() != v1::JobSpec::FP16) continue;
    ASSIGN_OR_RETURN(const auto saved, checkpoints.Get(job.id(), index, std::nullopt));
    if (!saved || saved->manifest.has_scaler()) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("run ", run.name(), " was saved by a release that did not keep fp16's loss ",
                     "scale; export it, and start a job from those weights"));
  }
  return absl::OkStatus();
}

void EraseFiles(const UnusedFiles& unused, ClusterEnvironment& environment) {
  for (const std::string& digest : unused.input_digests) environment.EraseInput(digest);
  for (const std::string& folder : unused.sealed_folders) environment.EraseSealed(folder);
}

}  // namespace lockstep
