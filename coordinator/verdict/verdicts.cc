#include "coordinator/verdict/verdicts.h"

#include "common/status.h"
#include "coordinator/verdict/judge_run.h"
#include "coordinator/verdict/judge_script.h"
#include "coordinator/verdict/probes.h"

namespace lockstep {

absl::Status AdvanceVerdicts(ActiveJob& active, Stores& stores) {
  const v1::Job& job = active.job;
  if (job.runs(kReferenceRun).state() != v1::SUCCEEDED || active.stopping())
    return absl::OkStatus();
  for (int index = kReferenceRun + 1; index < job.runs_size(); ++index) {
    const v1::Run& run = job.runs(index);
    if (run.has_probe() || run.state() != v1::SUCCEEDED || run.verdict()) continue;
    // Judging it again would only end in waiting for the same probe.
    if (HasUnfinishedProbe(job, run)) continue;
    Comparison comparison(active, index, stores);
    RETURN_IF_ERROR(run.spec().has_recorded() ? JudgeScript(comparison) : JudgeRun(comparison));
  }
  return absl::OkStatus();
}

void ClearVerdicts(v1::Job& job) {
  while (job.runs().rbegin()->has_probe()) job.mutable_runs()->RemoveLast();
  job.clear_verdict();
  for (v1::Run& run : *job.mutable_runs()) {
    run.clear_verdict();
    run.clear_verdict_reason();
    run.clear_first_difference();
    run.clear_twin();
    run.clear_drift();
  }
}

}  // namespace lockstep
