// The changes of state that concern one job alone. They change only the job in memory, and mark it
// for saving. A run is identified by its index in `Job.runs`.
#pragma once

#include <string_view>

#include "coordinator/store/active_job.h"

namespace lockstep {

// Fails a run, and with it the job unless the run is a candidate, a probe or part of a sweep. A job
// that is already stopping keeps its first cause.
void FailRun(ActiveJob& active, int run, std::string_view cause);

// Tells the user why a run waits. It does nothing to a run that is not queued.
void SetWaitingReason(ActiveJob& active, int run, std::string_view reason);

// Gives an attempt a failure, upon which its workers kill its ranks. The first failure stays,
// unless a later one is closer to the root cause, as a crash is than the stall that it caused.
void AbortAttempt(ActiveJob& active, v1::AttemptRecord& attempt, const v1::Failure& failure);

// Asks an attempt to save a checkpoint and end, so that its run can move without losing a step. An
// attempt that has nothing to save is aborted instead.
void PauseAttempt(ActiveJob& active, v1::AttemptRecord& attempt, std::string_view reason);

// Pauses an attempt for the sake of its own comparison. That is no interruption of its run, which
// therefore does not shrink.
void StepAside(ActiveJob& active, v1::AttemptRecord& attempt, std::string_view reason);

// Ends the probes that no verdict waits for and, under `compare.stop_early`, the runs too.
void StopUnneededRuns(ActiveJob& active);

// Copies the progress that a report shows, such as the step and the peak memory, to the run.
void ApplyProgress(ActiveJob& active, v1::AttemptRecord& attempt, const v1::Report& report);

// For an attempt that ended before its run was done: queues the run again, or fails it if the
// failure would recur or its attempts are used up.
void RetryOrFail(ActiveJob& active, const v1::AttemptRecord& attempt);

// Gives the job its final state if it has no attempt and will get none.
void FinishIfDone(ActiveJob& active);

}  // namespace lockstep
