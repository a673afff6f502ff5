#include "coordinator/verdict/probes.h"

#include <algorithm>

#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"

namespace lockstep {
namespace {

v1::JobSpec ProbeSpec(const v1::Run& original, int steps, v1::Probe::Kind kind) {
  v1::JobSpec spec = InProbe(original.spec());
  // A probe that stops early must still follow the original's learning rates.
  v1::Optimizer::Schedule& schedule = *spec.mutable_optimizer()->mutable_schedule();
  if (!schedule.has_total_steps()) schedule.set_total_steps(spec.steps());
  spec.set_steps(steps);
  // The probe may not shrink, as a fault of the original's mesh would not show on another one.
  *spec.mutable_min_mesh() = *spec.mutable_mesh() = original.mesh();
  if (kind != v1::Probe::REPLAY)
    spec.set_precision(kind == v1::Probe::FP32_TWIN ? v1::JobSpec::FP32 : v1::JobSpec::FP64);
  return spec;
}

bool HasSameSubject(const v1::Run& known, int steps, const v1::Probe& probe) {
  return known.spec().steps() == steps && known.probe().phase() == probe.phase() &&
         known.probe().tensor() == probe.tensor() &&
         std::ranges::equal(known.probe().single_steps(), probe.single_steps());
}

}  // namespace

int FindOrQueueProbe(ActiveJob& active, const std::string& name, int original, int steps,
                     const v1::Probe& probe) {
  v1::Job& job = active.job;
  steps = std::min(steps, job.runs(original).spec().steps());
  std::string free_name = name;
  for (int number = 2; FindRun(job, free_name).ok(); ++number) {
    const int known = *FindRun(job, free_name);
    if (HasSameSubject(job.runs(known), steps, probe)) return known;
    free_name = absl::StrCat(name, " ", number);
  }
  v1::Run& run = *job.add_runs();
  run.set_name(free_name);
  run.set_state(v1::QUEUED);
  run.set_step(0);
  run.set_attempts(0);
  *run.mutable_probe() = probe;
  const v1::Run& model = job.runs(original);
  *run.mutable_submitted_mesh() =
      model.has_submitted_mesh() ? model.submitted_mesh() : model.spec().mesh();
  *run.mutable_spec() = ProbeSpec(job.runs(original), steps, probe.kind());
  active.is_dirty = true;
  return job.runs_size() - 1;
}

std::string TwinName(const v1::Run& run) { return run.name() + "/twin"; }

bool HasUnfinishedProbe(const v1::Job& job, const v1::Run& run) {
  return std::ranges::any_of(job.runs(), [&](const v1::Run& probe) {
    return !IsFinal(probe.state()) && probe.name().starts_with(run.name() + "/");
  });
}

v1::Job PublicView(v1::Job job) {
  auto& runs = *job.mutable_runs();
  const auto first = std::ranges::find_if(runs, &v1::Run::has_probe);
  job.mutable_probes()->Add(first, runs.end());
  runs.erase(first, runs.end());
  return job;
}

}  // namespace lockstep
