#include "coordinator/verdict/probes.h"

#include <algorithm>

#include "common/spec/fields.h"
#include "common/spec/job_state.h"

namespace lockstep {
namespace {

v1::JobSpec ProbeSpec(const v1::Run& original, int steps, v1::Probe::Kind kind) {
  v1::JobSpec spec = original.spec();
  // A probe that stops early must still follow the original's learning rates.
  v1::Optimizer::Schedule& schedule = *spec.mutable_optimizer()->mutable_schedule();
  if (!schedule.has_total_steps()) schedule.set_total_steps(spec.steps());
  spec.set_steps(std::min(steps, spec.steps()));
  // The probe may not shrink, as a fault of the original's mesh would not show on another one.
  *spec.mutable_min_mesh() = *spec.mutable_mesh() = original.mesh();
  ClearFields(v1::FieldRole::MEASUREMENT, spec);
  spec.clear_cuda_graphs();
  if (kind != v1::Probe::REPLAY) spec.set_precision(v1::JobSpec::FP64);
  return spec;
}

}  // namespace

int FindOrQueueProbe(ActiveJob& active, const std::string& name, int original, int steps,
                     const v1::Probe& probe) {
  v1::Job& job = active.job;
  if (const absl::StatusOr<int> known = FindRun(job, name); known.ok()) return *known;
  v1::Run& run = *job.add_runs();
  run.set_name(name);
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
