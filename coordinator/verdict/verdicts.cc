#include "coordinator/verdict/verdicts.h"

#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/verdict/judge_run.h"
#include "coordinator/verdict/judge_script.h"
#include "coordinator/verdict/probes.h"

namespace lockstep {

absl::Status AdvanceVerdicts(ActiveJob& active, Stores& stores) {
  const v1::Job& job = active.job;
  for (int index = 0; index < job.runs_size() && !active.stopping(); ++index) {
    const v1::Run& run = job.runs(index);
    // Judging it again while it has a probe under way would only end in waiting for that.
    if (!IsCandidate(job, index) || run.verdict() || HasUnfinishedProbe(job, run)) continue;
    Comparison comparison(active, index, stores);
    RETURN_IF_ERROR(run.spec().has_recorded() ? JudgeScript(comparison) : JudgeRun(comparison));
  }
  return absl::OkStatus();
}

void CopyVerdict(const v1::Run& from, v1::Run& to) {
  to.set_verdict(from.verdict());
  to.set_verdict_reason(from.verdict_reason());
  to.clear_first_difference();
  to.clear_twin();
  to.clear_drift();
  to.clear_smallest_visible_fault();
  if (from.has_first_difference()) *to.mutable_first_difference() = from.first_difference();
  if (from.has_twin()) *to.mutable_twin() = from.twin();
  if (from.has_drift()) to.set_drift(from.drift());
  if (from.has_smallest_visible_fault())
    to.set_smallest_visible_fault(from.smallest_visible_fault());
}

void ClearVerdicts(v1::Job& job) {
  while (job.runs().rbegin()->has_probe()) job.mutable_runs()->RemoveLast();
  job.clear_verdict();
  for (v1::Run& run : *job.mutable_runs()) CopyVerdict({}, run);
}

}  // namespace lockstep
