#include "tests/coordinator/simulation/fake_training.h"

#include <algorithm>
#include <vector>

#include "common/spec/run_spec.h"

namespace lockstep::simulation {
namespace {

void Observe(FakeRanks& ranks) {
  if (!ranks.assignment.observe()) return;
  v1::Observation& observation = *ranks.queued.add_observations();
  observation.set_step(*ranks.step);
  v1::Observation::Subject& subject = *observation.add_subjects();
  subject.set_phase(*ranks.step == 0 ? v1::INITIAL_STATE : v1::PARAMETER);
  subject.set_tensor("w");
  observation.add_fingerprints(ranks.weights);
  observation.add_norms(1);
}

}  // namespace

void FakeTraining::Step(const std::string& attempt_id, std::span<FakeWorker> workers) {
  std::vector<FakeRanks*> all;
  int count = 0;
  for (FakeWorker& worker : workers) {
    if (!worker.attempts.contains(attempt_id)) continue;
    FakeRanks& ranks = worker.attempts[attempt_id];
    if (ranks.alive && !ranks.step) Load(worker, ranks);
    if (!ranks.alive || !ranks.step) continue;
    all.push_back(&ranks);
    count += ranks.assignment.ranks_size();
  }
  if (all.empty()) return;
  const v1::JobSpec& spec = all[0]->assignment.spec();
  if (count < RankCount(spec.mesh())) {
    if (met_.contains(attempt_id) && world_.OneIn(2)) all[0]->End(v1::Failure::LOST_TOUCH);
    return;
  }

  FakeRanks& first = **std::ranges::min_element(
      all, {}, [](const FakeRanks* ranks) { return ranks->assignment.ranks(0).rank(); });
  if (met_.insert(attempt_id).second) {
    first.queued.mutable_ready()->set_steps(spec.steps());
    if (*first.step == 0) Observe(first);
  }
  if (*first.step + 1 == StepOfLabel(spec, kOverflowsAt) && *first.step < spec.steps()) {
    for (FakeRanks* ranks : all) ranks->End(v1::Failure::PERMANENT);
    return;
  }
  if (*first.step < spec.steps()) {
    for (FakeRanks* ranks : all) ranks->weights = Train(spec, ranks->weights, ++*ranks->step);
    Observe(first);
    v1::StepMetrics& metrics = *first.queued.add_metrics();
    metrics.set_step(*first.step);
    // The invariants read each step's weights from this field.
    metrics.set_tokens(static_cast<int64_t>(first.weights));
  }
  if (*first.step == spec.steps()) first.queued.set_fingerprint(first.weights);
  const bool ends = *first.step == spec.steps() || first.assignment.pause();
  for (FakeRanks* ranks : all) {
    const bool is_due = ends || *ranks->step % spec.checkpoint().every() == 0;
    if (is_due && !ranks->assignment.has_probe()) Save(*ranks);
    if (ends) ranks->End(std::nullopt);
  }
}

void FakeTraining::Load(const FakeWorker& worker, FakeRanks& ranks) {
  const v1::Assignment& assignment = ranks.assignment;
  ranks.weights = assignment.spec().seed();
  if (assignment.start_step() > 0) {
    if (!worker.Reaches(coordinator_)) return;
    const auto attempt =
        coordinator_->worker_requests().FindAttempt(worker.lease, assignment.attempt_id());
    if (!attempt.ok()) return;
    const std::optional<SavedCheckpoint> saved = *coordinator_.stores().checkpoints().Get(
        attempt->job_id, attempt->run, attempt->start_step);
    const std::map<std::string, bool>& is_damaged = coordinator_.files().sealed;
    Require(saved && is_damaged.contains(saved->folder), "a restore point stays");
    if (is_damaged.at(saved->folder)) return ranks.End(v1::Failure::DAMAGED_CHECKPOINT);
    ranks.weights = std::stoull(saved->manifest.shards(0).digest().substr(0, 16), nullptr, 16);
    ++world_.tally[assignment.has_probe() ? "replays from a checkpoint" : "restores"];
  }
  ranks.step = assignment.start_step();
}

void FakeTraining::Save(FakeRanks& ranks) {
  const v1::Assignment& assignment = ranks.assignment;
  auto& open = coordinator_.files().open;
  if (open.contains(assignment.attempt_id())) open[assignment.attempt_id()].insert(*ranks.step);
  for (const v1::Assignment::Rank& rank : assignment.ranks()) {
    v1::CheckpointPart& part = *ranks.queued.add_parts();
    part.set_rank(rank.rank());
    part.mutable_checkpoint()->set_step(*ranks.step);
    part.mutable_checkpoint()->set_format_version(1);
    if (assignment.spec().has_validation())
      part.mutable_checkpoint()->set_val_loss(static_cast<double>(ranks.weights % 1000));
    // The shard's digest carries the weights, so no file is needed.
    part.mutable_checkpoint()->add_shards()->set_digest(
        absl::StrCat(absl::Hex(ranks.weights, absl::kZeroPad16), std::string(48, '0')));
  }
}

}  // namespace lockstep::simulation
