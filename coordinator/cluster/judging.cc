#include "coordinator/cluster/judging.h"

#include <algorithm>

#include "common/spec/job_state.h"
#include "coordinator/verdict/verdicts.h"

namespace lockstep {
namespace {

// Whether a run has started or ended between two copies of a job. A run that starts forgets the
// steps that it will take again, so what was read of it meanwhile need not fit together.
bool HasRunStartedOrEnded(const ActiveJob& before, const ActiveJob& after) {
  if (before.record.turn() != after.record.turn()) return true;
  return !std::equal(after.job.runs().begin(), after.job.runs().end(), before.job.runs().begin(),
                     [](const v1::Run& one, const v1::Run& other) {
                       return one.state() == other.state() && one.attempts() == other.attempts();
                     });
}

// Judging gives verdicts and appends probes, and changes nothing else.
void AdoptVerdicts(const ActiveJob& judged, ActiveJob& active) {
  for (int index = 0; index < judged.job.runs_size(); ++index) {
    if (index == active.job.runs_size()) *active.job.add_runs() = judged.job.runs(index);
    CopyVerdict(judged.job.runs(index), *active.job.mutable_runs(index));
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
  if (active == nullptr || active->stopping() || IsFinal(active->job.state())) return;
  if (HasRunStartedOrEnded(judged, *active)) return RequestVerdicts(state, *active);
  AdoptVerdicts(judged, *active);
  if (status.ok()) return;
  active->job.set_error(absl::StrCat("cannot give a verdict: ", status.message()));
  active->is_dirty = true;
}

}  // namespace lockstep
