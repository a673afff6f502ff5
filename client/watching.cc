#include "client/watching.h"

#include <iostream>
#include <optional>

#include "client/profile.h"
#include "client/progress.h"
#include "client/signal_catcher.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "display/format.h"

namespace lockstep {
namespace {

constexpr char kNoKeepBest[] = "--best needs a job with `checkpoint: {keep_best: true}`";

ExportOptions OptionsOfOut(const Arguments& arguments) {
  ExportOptions options;
  options.dtype = arguments.dtype;
  options.merges = arguments.merge;
  return options;
}

// The runs of a comparison or a sweep get a subfolder each.
Path FolderOfRun(const Arguments& arguments, const v1::JobSpec& run, int64_t runs) {
  const Path root = arguments.folder;
  return runs == 1 && run.sweep().empty() ? root : root / run.name();
}

absl::Status WriteResults(Connection& connection, const v1::Job& job, const Arguments& arguments) {
  for (int index = 0; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    // A script's trace has no weights to export.
    const bool has_weights =
        run.state() == v1::SUCCEEDED || (WasStoppedEarly(job, run) && run.checkpoint_step() > 0 &&
                                         (!arguments.best || run.has_best_step()));
    if (run.state() == v1::FAILED)
      std::cerr << "--out leaves out " << run.name()
                << ", which failed; `lockstep metrics` has its steps\n";
    if (!SavesCheckpoints(run) || !has_weights) continue;
    const Path folder = FolderOfRun(arguments, run.spec(), job.runs_size());
    ExportOptions options = OptionsOfOut(arguments);
    if (arguments.best) {
      ASSIGN_OR_RETURN(options.step, BestStep(run));
    }
    ASSIGN_OR_RETURN(const Exported exported, Export(connection, job, index, folder, options));
    Warn(exported.warnings);
    ASSIGN_OR_RETURN(const auto metrics, connection.Metrics(job.id(), run.name()));
    RETURN_IF_ERROR(WriteFile(folder / "metrics.csv", MetricsCsv(metrics)));
    if (run.spec().has_profile())
      RETURN_IF_ERROR(WriteProfile(connection, job.id(), run.name(), folder / "profile.json"));
  }
  return absl::OkStatus();
}

}  // namespace

ExitCode Outcome(const v1::Job& job) {
  if (job.state() != v1::SUCCEEDED) return ExitCode::kFailed;
  return job.verdict() > v1::EQUIVALENT ? ExitCode::kRunsDiffer : ExitCode::kDone;
}

absl::StatusOr<v1::Job> Follow(Connection& connection, const std::string& id, bool owns_job,
                               const v1::Job& known) {
  std::optional<SignalCatcher> catcher(std::in_place);
  Progress progress(known);
  const auto show = [&](const v1::Job& job) { progress.Show(job); };
  absl::StatusOr<v1::Job> job = connection.Watch(id, show, SignalCatcher::has_caught);
  catcher.reset();
  if (!absl::IsCancelled(job.status())) return job;
  if (!owns_job) {
    return absl::CancelledError(
        absl::StrCat("detached; ", id, " goes on. Use `lockstep watch` or `lockstep cancel`"));
  }
  RETURN_IF_ERROR(connection.Cancel(id).status());
  return connection.Watch(id, show, [] { return false; });
}

absl::StatusOr<int> BestStep(const v1::Run& run) {
  if (run.has_best_step()) return run.best_step();
  if (!run.spec().checkpoint().keep_best()) return BadInput(kNoKeepBest);
  return absl::FailedPreconditionError(
      absl::StrCat("--best: run ", run.name(), " has no checkpoint with a validation loss"));
}

absl::Status CheckOutFolder(const Arguments& arguments, std::span<const v1::JobSpec> runs) {
  if (arguments.folder.empty()) return absl::OkStatus();
  const ExportOptions options = OptionsOfOut(arguments);
  for (const v1::JobSpec& run : runs) {
    if (run.has_recorded()) continue;
    if (arguments.best && !run.checkpoint().keep_best()) return BadInput(kNoKeepBest);
    RETURN_IF_ERROR(CheckExportOptions(run, options));
  }
  absl::Status usable = FolderOfRun(arguments, runs[0], std::ssize(runs)) == arguments.folder
                            ? PrepareExportFolder(runs[0], arguments.folder, options)
                            : MakeFolder(arguments.folder);
  if (usable.ok()) usable = AtomicFile::Create(Path(arguments.folder) / "metrics.csv").status();
  return usable.ok() ? usable : BadInput("--out: ", usable.message());
}

absl::StatusOr<ExitCode> FollowAndReport(const Arguments& arguments, const Service& service,
                                         const v1::Job& queued) {
  std::cerr << absl::StrCat("job ", queued.id(), ", seed ", queued.seed(),
                            queued.has_origin() ? ", " + OriginText(queued.origin()) : "", "\n");
  ASSIGN_OR_RETURN(const v1::Job job,
                   Follow(*service.connection, queued.id(), service.local != nullptr, queued));
  Print(arguments, job, JobText);
  const bool has_results =
      job.state() == v1::SUCCEEDED || job.verdict() || (IsSweep(job) && job.state() == v1::FAILED);
  if (has_results && !arguments.folder.empty()) {
    RETURN_IF_ERROR(Within("the job is kept, and `lockstep export` can try again, but --out failed",
                           WriteResults(*service.connection, job, arguments)));
  }
  return Outcome(job);
}

}  // namespace lockstep
