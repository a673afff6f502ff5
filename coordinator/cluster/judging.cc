#include "coordinator/cluster/judging.h"

#include "common/spec/job_state.h"
#include "coordinator/verdict/verdicts.h"

namespace lockstep {
namespace {

// Judging changes only the runs that have ended, and appends probes.
void AdoptVerdicts(const ActiveJob& judged, ActiveJob& active) {
  for (int index = 0; index < judged.job.runs_size(); ++index) {
    const v1::Run& run = judged.job.runs(index);
    if (index == active.job.runs_size()) {
      *active.job.add_runs() = run;
    } else if (run.state() == v1::SUCCEEDED) {
      *active.job.mutable_runs(index) = run;
    }
  }
  active.events.insert(active.events.end(), judged.events.begin(), judged.events.end());
  active.is_dirty = active.is_dirty || judged.is_dirty;
}

}  // namespace

void RequestVerdicts(ClusterState& state, const ActiveJob& active) {
  if (IsComparison(active.job)) state.unjudged.insert(active.job.id());
}

void JudgeNextJob(ClusterState& state) {
  if (state.unjudged.empty()) return;
  const std::string id = std::move(state.unjudged.extract(state.unjudged.begin()).value());
  ActiveJob* active = state.queue.Find(id);
  if (active == nullptr) return;
  ActiveJob judged = {active->job, active->record};
  absl::Status status;
  state.environment.WithoutLock([&] { status = AdvanceVerdicts(judged, state.stores); });
  active = state.queue.Find(id);
  // If another run has ended meanwhile, or the job was resumed, it is judged again.
  if (active == nullptr || state.unjudged.contains(id) || active->stopping() ||
      IsFinal(active->job.state()))
    return;
  AdoptVerdicts(judged, *active);
  if (status.ok()) return;
  active->job.set_error(absl::StrCat("cannot give a verdict: ", status.message()));
  active->is_dirty = true;
}

}  // namespace lockstep
