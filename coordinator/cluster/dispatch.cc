#include "coordinator/cluster/dispatch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/proto_time.h"
#include "common/spec/arithmetic.h"
#include "common/spec/job_plan.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "coordinator/cluster/older_workers.h"
#include "coordinator/cluster/recovery.h"

namespace lockstep {
namespace {

// Returns how many consecutive ranks hold whole tensor-parallel groups. The ranks of one such group
// lie `spatial` or `context` apart.
int BlockOf(const v1::MeshShape& mesh) {
  return mesh.tensor() > 1 ? mesh.tensor() * SampleRanks(mesh) : 1;
}

// Whether the run has portable arithmetic, or will have on a worker that offers it.
bool MayBePortable(const v1::Run& run) {
  return run.spec().arithmetic() ? IsPortable(run.spec()) : run.allows_portable();
}

// Gives the job's runs the device and the arithmetic that they have left to the first placement. A
// run that no check has found to be portable leaves its arithmetic to its ranks, if they can
// choose.
void FillInDefaults(const v1::Worker& worker, v1::Run& placed, v1::Job& job) {
  if (!placed.spec().device()) {
    for (v1::Run& run : *job.mutable_runs()) {
      if (!run.spec().device()) run.mutable_spec()->set_device(worker.device());
    }
  }
  const bool has_portable = !worker.portable_numerics().empty();
  for (v1::Run& run : *job.mutable_runs()) {
    v1::JobSpec& spec = *run.mutable_spec();
    if (spec.arithmetic() || spec.device() != worker.device() || (IsSweep(job) && &run != &placed))
      continue;
    if (!has_portable) SetArithmetic(v1::JobSpec::VENDOR, spec);
    if (has_portable && run.allows_portable()) SetArithmetic(v1::JobSpec::PORTABLE, spec);
  }
}

}  // namespace

const std::string& NumericsOf(const v1::JobSpec& run, const v1::Worker& worker) {
  return IsPortable(run) ? worker.portable_numerics() : worker.numerics();
}

Demand DemandOf(const v1::Job& job, const v1::Run& run) {
  Demand demand;
  demand.ranks = RankCount(run.spec().mesh());
  demand.block = BlockOf(run.spec().mesh());
  demand.device = run.spec().device();
  demand.is_portable = MayBePortable(run);
  demand.needs_portable = IsPortable(run.spec());
  demand.data_roots = DataRoots(run.spec());
  demand.workers.insert(job.rank_workers().begin(), job.rank_workers().end());
  demand.has_one_rank_a_worker = !demand.workers.empty();
  demand.needs_later_release = !run.probe().single_steps().empty();
  if (!job.worker().empty()) demand.workers = {job.worker()};
  for (const v1::Run& other : job.runs()) {
    // The runs of a sweep are not compared, so each may go wherever it fits.
    if (other.spec().device() != demand.device || (IsSweep(job) && &other != &run)) continue;
    demand.needs_later_release |= NeedsLaterRelease(other.spec(), job.inputs());
    // A run whose ranks have yet to choose its arithmetic must suit the others of either kind.
    const bool is_open = !run.spec().arithmetic() && !run.allows_portable();
    if (!is_open && MayBePortable(other) != demand.is_portable) continue;
    demand.largest_ranks = std::max(demand.largest_ranks, RankCount(other.spec().mesh()));
    if (other.numerics().empty()) continue;
    (IsPortable(other.spec()) ? demand.portable_numerics : demand.numerics) = other.numerics();
  }
  return demand;
}

Dispatch ChooseLargest(const v1::Run& run, Demand demand, int most,
                       std::span<const WorkerView> workers) {
  int slots = std::min(most, Capacity(demand, workers));
  for (; const std::optional<v1::MeshShape> mesh = LargestMesh(run, slots);
       slots = demand.ranks - 1) {
    demand.ranks = demand.largest_ranks = RankCount(*mesh);
    demand.block = BlockOf(*mesh);
    Placement placement = Place(demand, workers);
    if (!placement.slots.empty()) return {*mesh, std::move(placement)};
  }
  demand.ranks = demand.largest_ranks = FewestRanks(run);
  demand.block = BlockOf(LargestMesh(run, demand.ranks).value_or(v1::MeshShape()));
  return {{}, {{}, Place(demand, workers).reason}};
}

void AddAttempt(ActiveJob& active, int index, const std::string& id, int step,
                const Dispatch& dispatch, std::span<const WorkerView> workers) {
  v1::Job& job = active.job;
  v1::Run& run = *job.mutable_runs(index);
  const v1::Worker& first = workers[dispatch.placement.slots[0].worker].worker;
  FillInDefaults(first, run, job);
  const std::string& numerics = NumericsOf(run.spec(), first);
  // A run has a checkpoint but no numerics only after a resume or a fork that allowed other
  // numerics.
  if (run.numerics().empty() && step > 0 && !run.has_probe()) {
    job.add_warnings(absl::StrCat("after step ", step, ", run ", run.name(),
                                  " was allowed other numerics, and has: ", numerics));
  }
  const std::string split =
      absl::StrCat("the workers have too few slots each to hold the tensor axis of run ",
                   run.name(), ", so it crosses between them");
  if (dispatch.placement.splits_blocks && !run.has_probe() &&
      std::ranges::count(job.warnings(), split) == 0)
    job.add_warnings(split);
  job.set_state(v1::RUNNING);
  run.set_state(v1::RUNNING);
  run.set_attempts(run.attempts() + 1);
  run.set_numerics(numerics);
  run.set_step(step);
  run.set_checkpoint_step(step);
  *run.mutable_mesh() = dispatch.mesh;
  run.clear_waiting_reason();
  run.clear_waiting_since();
  run.clear_step_split();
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
  active.AddEvent(v1::Event::ATTEMPT_STARTED,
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
  assignment.set_job_id(job.id());
  assignment.set_run_name(run.name());
  *assignment.mutable_spec() = run.spec();
  *assignment.mutable_spec()->mutable_mesh() = run.mesh();
  *assignment.mutable_spec()->mutable_step_timeout() = ToProto(StepTimeoutOn(run, run.mesh()));
  assignment.set_team(job.team());
  *assignment.mutable_root_files() = job.root_files();
  assignment.set_shares_tokens(job.worker().empty());
  for (const InputPath& wanted : InputPaths(run.spec())) {
    for (const v1::InputFile& input : job.inputs()) {
      if (input.path() == wanted.path) *assignment.add_inputs() = input;
    }
  }
  *assignment.mutable_ranks() = part.ranks();
  for (const v1::AttemptRecord::Part& each : attempt.parts())
    assignment.add_ranks_by_worker(each.ranks_size());
  const bool spans_workers = attempt.parts_size() > 1;
  assignment.set_served_rendezvous(spans_workers);
  assignment.set_address(spans_workers ? part.worker().address() : "127.0.0.1");
  assignment.set_observe(IsComparison(job));
  // Sketches are needed only by a candidate that rounds differently, and by its reference.
  const auto rounds_otherwise = [&](const v1::Run& other) {
    return !other.has_probe() && &other != &job.runs(0) && (attempt.run() == 0 || &other == &run) &&
           !RoundingDifferences(job.runs(0).spec(), other.spec()).empty();
  };
  assignment.set_sketch(IsComparison(job) && std::ranges::any_of(job.runs(), rounds_otherwise));
  if (run.has_probe()) *assignment.mutable_probe() = run.probe();
  assignment.set_stop(active.stopping() || attempt.has_failure());
  assignment.set_pause(!attempt.pause_reason().empty());
  assignment.set_start_step(attempt.start_step());
  return assignment;
}

}  // namespace lockstep
