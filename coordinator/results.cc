#include "coordinator/results.h"

#include "common/manifest.h"
#include "common/status.h"
#include "coordinator/verdict.h"

namespace lockstep {
namespace {

absl::Status Judge(v1::Job& job, int index, JobStore& store) {
  ASSIGN_OR_RETURN(
      const std::optional<v1::Difference> difference,
      FirstDifference([&](int step) { return store.GetObservation(job.id(), 0, step); },
                      [&](int step) { return store.GetObservation(job.id(), index, step); }));
  v1::Run& candidate = *job.mutable_runs(index);
  if (difference) {
    candidate.set_verdict(JudgeDifference(job.runs(0).spec(), candidate.spec()));
    *candidate.mutable_first_difference() = *difference;
  } else if (candidate.fingerprint() == job.runs(0).fingerprint()) {
    candidate.set_verdict(v1::IDENTICAL);
  } else {
    return absl::DataLossError("the final states differ, but no observation does");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CompleteRun(v1::Job& job, int run, const v1::Checkpoint& checkpoint, JobStore& store,
                         const DigestStore& files) {
  v1::Run& finished = *job.mutable_runs(run);
  if (finished.step() != finished.spec().steps() || checkpoint.step() != finished.step()) {
    return absl::DataLossError(absl::StrCat("its ranks ended after step ", finished.step(), " of ",
                                            finished.spec().steps(), " without a last checkpoint"));
  }
  RETURN_IF_ERROR(CheckManifest(checkpoint));
  for (const v1::Checkpoint::Shard& shard : checkpoint.shards()) {
    RETURN_IF_ERROR(Within("a checkpoint shard is missing", files.Find(shard.digest()).status()));
  }
  RETURN_IF_ERROR(store.CommitCheckpoint(job.id(), run, checkpoint));
  ASSIGN_OR_RETURN(const double median, store.MedianStepSeconds(job.id(), run));
  finished.set_median_step_seconds(median);
  finished.set_state(v1::SUCCEEDED);

  if (job.runs(0).state() != v1::SUCCEEDED) return absl::OkStatus();
  for (int index = 1; index < job.runs_size(); ++index) {
    if (job.runs(index).state() == v1::SUCCEEDED && !job.runs(index).verdict()) {
      RETURN_IF_ERROR(Judge(job, index, store));
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
