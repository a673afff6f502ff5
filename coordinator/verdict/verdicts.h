// Reaches each candidate's verdict, by way of the probes that it needs.
//
// Within the coordinator a job's probes follow its own runs in `Job.runs`, so that they are placed
// and recovered as any run is.
#pragma once

#include "coordinator/store/job_store.h"

namespace lockstep {

// Gives the verdicts that can now be given, and queues the probes that the others wait for.
absl::Status Inquire(ActiveJob& active, JobStore& store);

// Drops the probes and the verdicts, for a job whose runs go on.
void ForgetVerdicts(v1::Job& job);

// The job as the API shows it.
v1::Job Published(v1::Job job);

absl::StatusOr<v1::Distances> DistancesOf(const v1::Job& job, int candidate, bool of_twins,
                                          JobStore& store);

}  // namespace lockstep
