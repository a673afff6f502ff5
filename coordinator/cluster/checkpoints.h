// What the coordinator makes of an attempt's work.
#pragma once

#include "absl/status/status.h"
#include "coordinator/cluster/environment.h"
#include "coordinator/store/job_store.h"

namespace lockstep {

// Commits each checkpoint of which all of the attempt's ranks have stored their parts. Older ones
// go only after that is durable.
absl::Status CommitCheckpoints(ActiveJob& active, v1::AttemptRecord& attempt, JobStore& store,
                               Premises& premises);

// Sets aside the checkpoint from which the attempt could not start.
absl::Status SetAsideCheckpoint(ActiveJob& active, const v1::AttemptRecord& attempt,
                                JobStore& store);

// FailedPrecondition if a queued run's checkpoint lacks something that it needs to go on.
absl::Status CheckResumable(const v1::Job& job, JobStore& store);

// For an attempt that is over: marks its run SUCCEEDED if it has done all there is, and says so.
absl::StatusOr<bool> CompleteRun(ActiveJob& active, const v1::AttemptRecord& attempt,
                                 JobStore& store);

void Erase(const JobStore::Garbage& garbage, Premises& premises);

}  // namespace lockstep
