#include "coordinator/cluster/transitions.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/spec/arithmetic.h"
#include "common/spec/failure.h"
#include "common/spec/job_plan.h"
#include "common/spec/job_state.h"
#include "common/spec/run_spec.h"
#include "common/text.h"
#include "coordinator/cluster/dispatch.h"
#include "google/protobuf/util/time_util.h"

namespace lockstep {
namespace {

using google::protobuf::util::TimeUtil;

// Orders failures by how close they are to the root cause. Ranks usually lose touch or stall
// because of another failure, which may be reported later.
int Directness(const v1::Failure& failure) {
  return failure.kind() == v1::Failure::LOST_TOUCH ? 0
         : failure.kind() == v1::Failure::STALL    ? 1
                                                   : 2;
}

void AddToMean(const v1::StepSplit& step, v1::StepSplit& mean) {
  mean.set_steps(mean.steps() + 1);
  const auto moved = [&](double from, double to) { return from + (to - from) / mean.steps(); };
  mean.set_compute(moved(mean.compute(), step.compute()));
  mean.set_communication(moved(mean.communication(), step.communication()));
  mean.set_data(moved(mean.data(), step.data()));
  mean.set_waiting(moved(mean.waiting(), step.waiting()));
}

// A sweep in which some runs have failed fails only once the others have ended too.
void FailIfAllRunsEnded(v1::Job& job) {
  if (!std::ranges::all_of(job.runs(), IsFinal, &v1::Run::state)) return;
  std::vector<std::string> failed;
  for (const v1::Run& run : job.runs()) {
    if (run.state() != v1::SUCCEEDED) failed.push_back(run.name());
  }
  job.set_error(absl::StrCat(failed.size(), " of ", Counted(job.runs_size(), "run"),
                             " failed: ", BoundedList(failed, "; ")));
}

bool HaveAllVerdicts(const v1::Job& job) {
  for (int index = 0; index < job.runs_size(); ++index) {
    if (IsCandidate(job, index) && !job.runs(index).verdict()) return false;
  }
  return true;
}

// Whether the job has done all that it will do, although a candidate may have failed.
bool IsComplete(const v1::Job& job) {
  return HaveAllVerdicts(job) && std::ranges::all_of(job.runs(), [&](const v1::Run& run) {
           return run.has_probe() || run.state() == v1::SUCCEEDED || run.state() == v1::CANCELLED ||
                  (run.state() == v1::FAILED && run.verdict());
         });
}

}  // namespace

void FailRun(ActiveJob& active, int run, std::string_view cause) {
  if (active.stopping()) return;
  active.is_dirty = true;
  v1::Run& failed = *active.job.mutable_runs(run);
  failed.set_state(v1::FAILED);
  if (run > 0 || IsSweep(active.job)) {
    failed.clear_waiting_reason();
    failed.clear_waiting_since();
    return failed.set_interruption(cause);
  }
  active.job.set_error(active.job.runs_size() == 1
                           ? std::string(cause)
                           : absl::StrCat("run ", failed.name(), ": ", cause));
}

void SetWaitingReason(ActiveJob& active, int run, std::string_view reason) {
  v1::Run& waiting = *active.job.mutable_runs(run);
  if (waiting.state() != v1::QUEUED || waiting.waiting_reason() == reason) return;
  active.needs_notification = true;
  waiting.set_waiting_reason(reason);
  if (!waiting.has_waiting_since()) *waiting.mutable_waiting_since() = TimeUtil::GetCurrentTime();
}

void AbortAttempt(ActiveJob& active, v1::AttemptRecord& attempt, const v1::Failure& failure) {
  if (attempt.has_failure() && Directness(failure) <= Directness(attempt.failure())) return;
  active.is_dirty = true;
  *attempt.mutable_failure() = failure;
}

void PauseAttempt(ActiveJob& active, v1::AttemptRecord& attempt, std::string_view reason) {
  if (active.stopping() || attempt.has_failure() || !attempt.pause_reason().empty()) return;
  if (!attempt.ready() || !SavesCheckpoints(active.RunOf(attempt)))
    return AbortAttempt(active, attempt, MakeFailure(v1::Failure::INTERRUPTION, reason));
  attempt.set_pause_reason(reason);
  active.AddEvent(v1::Event::ATTEMPT_PAUSING, reason, &active.RunOf(attempt));
}

void StepAside(ActiveJob& active, v1::AttemptRecord& attempt, std::string_view reason) {
  if (!attempt.has_failure() && attempt.pause_reason().empty()) attempt.set_steps_aside(true);
  PauseAttempt(active, attempt, reason);
}

void StopUnneededRuns(ActiveJob& active) {
  v1::Job& job = active.job;
  if (!IsComparison(job) || active.stopping()) return;
  const bool stops_early = job.spec().compare().stop_early() && !active.record.ignores_stop_early();
  const bool is_judged = HaveAllVerdicts(job);
  const auto is_unneeded = [&](const v1::Run& run) {
    return run.has_probe() ? is_judged : stops_early && (is_judged || run.verdict());
  };
  for (v1::AttemptRecord& attempt : *active.record.mutable_attempts()) {
    if (is_unneeded(active.RunOf(attempt))) StepAside(active, attempt, "no verdict waits for it");
  }
  for (v1::Run& run : *job.mutable_runs()) {
    if (run.state() != v1::QUEUED || !is_unneeded(run)) continue;
    run.set_state(v1::CANCELLED);
    run.clear_waiting_reason();
    run.clear_waiting_since();
    active.is_dirty = true;
  }
}

void ApplyProgress(ActiveJob& active, v1::AttemptRecord& attempt, const v1::Report& report) {
  v1::Run& run = active.RunOf(attempt);
  if (report.has_ready()) {
    attempt.set_ready(true);
    run.mutable_spec()->set_steps(report.ready().steps());
    run.set_most_stages(report.ready().most_stages());
    if (!run.spec().arithmetic() && report.ready().arithmetic()) {
      SetArithmetic(report.ready().arithmetic(), *run.mutable_spec());
      run.set_numerics(NumericsOf(run.spec(), attempt.parts(0).worker()));
    }
    if (report.ready().has_recording()) *run.mutable_recording() = report.ready().recording();
    const std::string& dependence = report.ready().cut_dependence();
    // The job has this warning already if a worker checked it at its submission.
    const std::string warning = CutDependenceWarning(run.name(), dependence);
    if (IsComparison(active.job) && !run.has_probe() && run.cut_dependence() != dependence &&
        run.spec().cut().data() != active.job.runs(0).spec().cut().data() &&
        std::ranges::count(active.job.warnings(), warning) == 0)
      active.job.add_warnings(warning);
    run.set_cut_dependence(dependence);
  }
  if (!report.metrics().empty()) {
    *run.mutable_latest() = *report.metrics().rbegin();
    run.set_step(run.latest().step());
  }
  for (const v1::StepMetrics& metrics : report.metrics()) {
    if (metrics.has_val_loss()) (*active.record.mutable_validations())[attempt.run()] = metrics;
  }
  for (const v1::StepSplit& split : report.splits()) AddToMean(split, *run.mutable_step_split());
  if (report.has_fingerprint()) {
    run.set_fingerprint(absl::StrCat(absl::Hex(report.fingerprint(), absl::kZeroPad16)));
  }
  for (const int64_t peak : report.peak_memory_bytes()) {
    run.set_peak_memory_bytes(std::max(run.peak_memory_bytes(), peak));
  }
  for (const int64_t peak : report.peak_tensor_bytes()) {
    run.set_peak_tensor_bytes(std::max(run.peak_tensor_bytes(), peak));
  }
  attempt.mutable_positions()->MergeFrom(report.positions());
}

void RetryOrFail(ActiveJob& active, const v1::AttemptRecord& attempt) {
  v1::Run& run = active.RunOf(attempt);
  run.clear_fingerprint();
  run.clear_median_step_seconds();
  if (active.stopping()) {
    active.AddEvent(v1::Event::ATTEMPT_INTERRUPTED,
                    active.job.cancel_requested() ? "the job was cancelled" : "the job failed",
                    &run);
    return;
  }
  v1::Failure failure = attempt.failure();
  if (!attempt.has_failure()) {
    failure = attempt.pause_reason().empty()
                  ? MakeFailure(v1::Failure::CRASH, "its ranks ended without a last checkpoint")
                  : MakeFailure(v1::Failure::INTERRUPTION, attempt.pause_reason());
  }
  std::string cause = failure.text();
  const int ranks = RankCount(run.mesh());
  // It is no fault of the job if it runs out of memory on a smaller mesh than it asked for.
  if (failure.kind() == v1::Failure::OUT_OF_MEMORY && ranks < RankCount(run.spec().mesh())) {
    run.set_too_few_ranks(ranks);
    failure.set_kind(v1::Failure::INTERRUPTION);
  }
  const bool counts = failure.kind() != v1::Failure::INTERRUPTION &&
                      failure.kind() != v1::Failure::DAMAGED_CHECKPOINT;
  active.AddEvent(counts ? v1::Event::ATTEMPT_FAILED : v1::Event::ATTEMPT_INTERRUPTED, cause, &run);
  run.set_failed_attempts(run.failed_attempts() + (counts ? 1 : 0));
  if (failure.kind() == v1::Failure::PERMANENT || failure.kind() == v1::Failure::OUT_OF_MEMORY)
    return FailRun(active, attempt.run(), cause);
  if (const int most = MaxAttempts(run.spec()); run.failed_attempts() >= most)
    return FailRun(active, attempt.run(), absl::StrCat(cause, " (max_attempts is ", most, ")"));
  run.set_state(v1::QUEUED);
  if (counts || !attempt.steps_aside()) run.set_interruption(cause);
}

void FinishIfDone(ActiveJob& active) {
  v1::Job& job = active.job;
  if (IsFinal(job.state()) || !active.record.attempts().empty()) return;
  const bool is_complete = IsComplete(job);
  if (IsSweep(job) && !active.stopping() && !is_complete) FailIfAllRunsEnded(job);
  if (!active.stopping() && !is_complete) return;
  // A candidate's failure fails the job, unless the comparison has found that run to be at fault.
  const auto unexplained = std::ranges::find_if(job.runs(), [](const v1::Run& run) {
    return run.state() == v1::FAILED && run.verdict() == v1::INCONCLUSIVE;
  });
  const bool has_failed = is_complete && unexplained != job.runs().end();
  if (has_failed)
    job.set_error(absl::StrCat("run ", unexplained->name(), ": ", unexplained->interruption()));
  job.set_state(has_failed               ? v1::FAILED
                : is_complete            ? v1::SUCCEEDED
                : job.cancel_requested() ? v1::CANCELLED
                                         : v1::FAILED);
  *job.mutable_end_time() = TimeUtil::GetCurrentTime();
  for (v1::Run& run : *job.mutable_runs()) {
    run.clear_waiting_reason();
    run.clear_waiting_since();
    if (!IsFinal(run.state())) run.set_state(v1::CANCELLED);
    if (is_complete) job.set_verdict(std::max(job.verdict(), run.verdict()));
  }
  active.AddEvent(v1::Event::JOB_ENDED, absl::StrCat(v1::State_Name(job.state()),
                                                     job.error().empty() ? "" : ": ", job.error()));
}

}  // namespace lockstep
