#include "coordinator/dispatch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/job_plan.h"
#include "common/run_spec.h"
#include "coordinator/recovery.h"

namespace lockstep {

Dispatch ChooseSlots(const v1::Job& job, const v1::Run& run, std::span<const WorkerView> workers) {
  Demand demand;
  demand.ranks = RankCount(run.spec().mesh());
  demand.device = run.spec().device();
  demand.worker = job.worker();
  for (const v1::Run& other : job.runs()) {
    if (other.spec().device() != demand.device) continue;
    demand.largest_ranks = std::max(demand.largest_ranks, RankCount(other.spec().mesh()));
    if (!other.numerics().empty()) demand.numerics = other.numerics();
  }
  if (run.interruption().empty()) return {run.spec().mesh(), Place(demand, workers)};
  const std::optional<v1::MeshShape> mesh = LargestMesh(run, Capacity(demand, workers));
  demand.ranks = demand.largest_ranks = mesh ? RankCount(*mesh) : FewestRanks(run);
  return {mesh.value_or(v1::MeshShape()), Place(demand, workers)};
}

void BeginAttempt(ActiveJob& active, int index, const std::string& id, int step,
                  const Dispatch& dispatch, std::span<const WorkerView> workers) {
  v1::Job& job = active.job;
  v1::Run& run = *job.mutable_runs(index);
  const v1::Worker& first = workers[dispatch.placement.slots[0].worker].worker;
  if (!run.spec().device()) {
    for (v1::Run& other : *job.mutable_runs()) {
      if (!other.spec().device()) other.mutable_spec()->set_device(first.device());
    }
  }
  // Only a resume that allows other numerics leaves a run with steps and none.
  if (run.numerics().empty() && step > 0) {
    job.add_warnings(absl::StrCat("after step ", step, ", run ", run.name(),
                                  " was allowed other numerics, and has: ", first.numerics()));
  }
  job.set_state(v1::RUNNING);
  run.set_state(v1::RUNNING);
  run.set_attempts(run.attempts() + 1);
  run.set_numerics(first.numerics());
  run.set_step(step);
  run.set_checkpoint_step(step);
  *run.mutable_mesh() = dispatch.mesh;
  run.clear_waiting_reason();
  run.clear_rank_workers();

  v1::AttemptRecord& attempt = *active.record.add_attempts();
  attempt.set_id(id);
  attempt.set_run(index);
  attempt.set_start_step(step);
  std::vector<std::string> names;
  for (const Placement::Slot& slot : dispatch.placement.slots) {
    const WorkerView& view = workers[slot.worker];
    if (names.empty() || names.back() != view.worker.name()) {
      names.push_back(view.worker.name());
      v1::AttemptRecord::Part& part = *attempt.add_parts();
      part.set_lease_id(view.lease);
      *part.mutable_worker() = view.worker;
    }
    v1::Assignment::Rank& rank = *attempt.mutable_parts()->rbegin()->add_ranks();
    rank.set_rank(run.rank_workers_size());
    rank.set_slot(slot.slot);
    run.add_rank_workers(view.worker.name());
  }
  active.Note(v1::Event::ATTEMPT_STARTED,
              absl::StrCat("from step ", step, " with ", MeshText(run.mesh()), " on ",
                           absl::StrJoin(names, ", ")),
              &run);
}

v1::Assignment AssignmentOf(const ActiveJob& active, const v1::AttemptRecord& attempt,
                            const v1::AttemptRecord::Part& part) {
  const v1::Job& job = active.job;
  const v1::Run& run = job.runs(attempt.run());
  v1::Assignment assignment;
  assignment.set_attempt_id(attempt.id());
  *assignment.mutable_spec() = run.spec();
  *assignment.mutable_spec()->mutable_mesh() = run.mesh();
  for (const InputPath& wanted : InputPaths(run.spec())) {
    for (const v1::InputFile& input : job.inputs()) {
      if (input.path() == wanted.path) *assignment.add_inputs() = input;
    }
  }
  *assignment.mutable_ranks() = part.ranks();
  const bool spans_workers = attempt.parts_size() > 1;
  assignment.set_served_rendezvous(spans_workers);
  assignment.set_address(spans_workers ? part.worker().address() : "127.0.0.1");
  assignment.set_observe(job.runs_size() > 1);
  // Distances are needed only where two runs may differ by rounding.
  const auto rounds_otherwise = [&](const v1::Run& other) {
    return !other.has_probe() && &other != &job.runs(0) && (attempt.run() == 0 || &other == &run) &&
           !RoundingDifferences(job.runs(0).spec(), other.spec()).empty();
  };
  assignment.set_sketch(std::ranges::any_of(job.runs(), rounds_otherwise));
  if (run.has_probe()) *assignment.mutable_probe() = run.probe();
  assignment.set_stop(active.stopping() || attempt.has_failure());
  assignment.set_pause(!attempt.pause_reason().empty());
  assignment.set_start_step(attempt.start_step());
  return assignment;
}

}  // namespace lockstep
