#include "tests/coordinator/simulation/invariants.h"

#include <algorithm>

#include "common/spec/job_state.h"

namespace lockstep::simulation {
namespace {

uint64_t UndisturbedWeights(const v1::JobSpec& run, int steps) {
  uint64_t weights = run.seed();
  for (int step = 1; step <= steps; ++step) weights = Train(run, weights, step);
  return weights;
}

}  // namespace

void Invariants::CheckAlways(std::span<const FakeClient> clients) {
  const int64_t changes = coordinator_.DatabaseChanges();
  if (std::exchange(checked_changes_, changes) == changes) return;
  for (const FakeClient& client : clients) {
    if (client.job_id().empty()) continue;
    const absl::StatusOr<ActiveJob> stored = coordinator_.stores().jobs().Get(client.job_id());
    Require(stored.ok(), "no job is lost");
    const auto& attempts = stored->record.attempts();
    Require(!IsFinal(stored->job.state()) || attempts.empty(), "a finished job has no attempt");
    for (int index = 0; index < stored->job.runs_size(); ++index) {
      const v1::Run& run = stored->job.runs(index);
      Require(std::ranges::count(attempts, index, &v1::AttemptRecord::run) <= 1,
              "no run runs twice");
      Require(run.failed_attempts() <= run.spec().max_attempts(),
              "max_attempts bounds the failures");
      Require(
          attempts_may_fail || run.failed_attempts() == 0 || StepOfLabel(run.spec(), kOverflowsAt),
          "restarts and drains spend no attempt");
      if (!run.has_probe()) CheckCheckpoints(stored->job, index);
      if (run.verdict()) CheckVerdict(run);
    }
  }
}

void Invariants::CheckCheckpoints(const v1::Job& job, int run) {
  CheckpointStore& checkpoints = coordinator_.stores().checkpoints();
  const auto page = *checkpoints.List(job.id(), run, 0, 100);
  int& newest_before = newest_steps_[{job.id(), run}];
  const auto& wanted = job.runs(run).spec().checkpoint();
  bool has_best = false;
  int undamaged = 0;
  int newest = 0;
  bool is_kept_or_superseded = newest_before == 0;
  for (const v1::CheckpointSummary& saved : page.items) {
    is_kept_or_superseded = is_kept_or_superseded || saved.step() >= newest_before;
    if (!saved.damage().empty()) continue;
    ++undamaged;
    newest = saved.step();
    if (!wanted.keep_best()) continue;
    has_best = has_best || saved.step() == job.runs(run).best_step();
    Require(saved.val_loss() >= job.runs(run).best_val_loss(), "no checkpoint beats the best");
  }
  Require(has_best == (wanted.keep_best() && undamaged > 0), "the best checkpoint is kept");
  if (has_best && undamaged > wanted.keep()) ++world_.tally["older best checkpoints"];
  Require(is_kept_or_superseded, "a committed checkpoint gives way only to a newer one");
  // A replay keeps its checkpoint even if a restart has saved a newer one before the difference.
  const bool may_be_replayed = IsComparison(job) && StepOfLabel(job.runs(1).spec(), kDiffersFrom);
  Require(undamaged <= wanted.keep() + (has_best ? 1 : 0) + (may_be_replayed ? 2 : 0),
          "no more checkpoints are kept than asked");
  newest_before = newest;
  if (newest == 0) return;
  Require(coordinator_.files().sealed.contains((*checkpoints.Get(job.id(), run, newest))->folder),
          "a committed checkpoint has its shards");
}

void Invariants::CheckVerdict(const v1::Run& candidate) {
  const std::optional<int> differs = StepOfLabel(candidate.spec(), kDiffersFrom);
  if (candidate.verdict() == v1::DIVERGED) {
    Require(differs == candidate.first_difference().step(), "DIVERGED names the fault's step");
    Require(candidate.first_difference().pattern() != v1::Difference::NOT_REPRODUCED,
            "a replay repeats a lasting fault");
  } else {
    Require(!differs || candidate.step() < *differs, "a step that differs makes the run DIVERGED");
    Require(
        candidate.state() == (candidate.verdict() == v1::IDENTICAL ? v1::SUCCEEDED : v1::FAILED),
        "any other verdict comes at the run's end");
  }
}

void Invariants::CheckComparison(const v1::Job& job) {
  const v1::Run& candidate = job.runs(1);
  Require(job.verdict() || job.cancel_requested() || job.runs(0).state() == v1::FAILED,
          "a candidate's failure does not end the comparison");
  if (!job.verdict()) return;
  ++world_.tally[v1::Verdict_Name(job.verdict())];
  Require((job.state() == v1::FAILED) == (job.verdict() == v1::INCONCLUSIVE),
          "only a failure that no fault explains fails the job");
  if (candidate.state() == v1::FAILED && job.verdict() == v1::DIVERGED)
    ++world_.tally["failed candidates that diverged"];
  for (const v1::Run* run : {&job.runs(0), &candidate}) {
    if (!WasStoppedEarly(job, *run)) continue;
    Require(job.spec().compare().stop_early(), "runs stop early only if the job asks for that");
    ++world_.tally["early stops"];
  }
}

void Invariants::CheckFinished(const std::string& job_id) {
  const v1::Job job = *coordinator_->job_requests().Get(job_id);
  ++world_.tally[v1::State_Name(job.state())];
  CheckEvents(job_id);
  if (IsSweep(job)) ++world_.tally["sweeps"];
  if (IsComparison(job)) CheckComparison(job);
  for (int index = 0; index < job.runs_size() && !job.runs(index).has_probe(); ++index) {
    const v1::Run& run = job.runs(index);
    Require(run.state() != v1::FAILED || jobs_may_fail_early ||
                StepOfLabel(run.spec(), kOverflowsAt) ||
                run.failed_attempts() == run.spec().max_attempts(),
            "a run is retried up to max_attempts");
    CheckTraining(job, index);
  }
}

void Invariants::CheckEvents(const std::string& job_id) {
  int unended = 0;
  const auto events = *coordinator_.stores().jobs().ListEvents(job_id, 0, 10'000);
  for (const v1::Event& event : events.items) {
    ++world_.tally[v1::Event::Kind_Name(event.kind())];
    if (event.text().starts_with("it makes room")) ++world_.tally["preemptions"];
    if (event.text().starts_with("it is the turn")) ++world_.tally["turns"];
    if (event.kind() > v1::Event::JOB_ENDED) continue;
    unended += event.kind() == v1::Event::JOB_ENDED ? -1 : 1;
    Require(unended == 0 || unended == 1, "a job ends once each time that it is queued");
  }
}

void Invariants::CheckTraining(const v1::Job& job, int run) {
  const auto metrics = coordinator_.stores().results().ListMetrics(job.id(), run, 0, 1000)->items;
  for (int step = 1; step <= std::ssize(metrics); ++step) {
    const auto weights = static_cast<int64_t>(UndisturbedWeights(job.runs(run).spec(), step));
    Require(metrics[step - 1].step() == step && metrics[step - 1].tokens() == weights,
            "metrics have each step once");
  }
  if (job.runs(run).state() != v1::SUCCEEDED) return;
  const int steps = job.runs(run).spec().steps();
  const uint64_t weights = std::stoull(job.runs(run).fingerprint(), nullptr, 16);
  Require(
      std::ssize(metrics) == steps && weights == UndisturbedWeights(job.runs(run).spec(), steps),
      "a run ends with the undisturbed run's weights");
}

}  // namespace lockstep::simulation
