// What the coordinator does with a run whose ranks have all finished.
#pragma once

#include "absl/status/status.h"
#include "common/digest_store.h"
#include "coordinator/job_store.h"

namespace lockstep {

// Commits the last checkpoint of the job's run number `run`, marks the run SUCCEEDED, and gives a
// verdict to every candidate that can now have one. The caller stores the job.
absl::Status CompleteRun(v1::Job& job, int run, const v1::Checkpoint& checkpoint, JobStore& store,
                         const DigestStore& files);

}  // namespace lockstep
