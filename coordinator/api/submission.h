// The RPCs that submit a job. Each checks that the caller's team may use the job's priority, data
// roots and files before it passes the job on. The errors are those that the RPCs document.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "coordinator/api/components.h"

namespace lockstep {

// Blocks until a worker has checked the job, but queues it unchecked rather than answer after the
// caller's `deadline`. If `is_wanted` returns false during the check, it creates no job.
absl::StatusOr<v1::Job> CreateJobFor(const Caller& caller, v1::CreateJobRequest request,
                                     Components& components, absl::Time deadline,
                                     absl::FunctionRef<bool()> is_wanted);
absl::StatusOr<v1::Job> ResumeJobFor(const Caller& caller, const v1::ResumeJobRequest& request,
                                     Components& components, absl::Time deadline,
                                     absl::FunctionRef<bool()> is_wanted);
// As CreateJobFor, but a fork that has `epochs` or another `cut.data` is never queued unchecked.
absl::StatusOr<v1::Job> ForkJobFor(const Caller& caller, const v1::ForkJobRequest& request,
                                   Components& components, absl::Time deadline,
                                   absl::FunctionRef<bool()> is_wanted);

// Blocks until a worker has checked the job, or until `is_wanted` returns false.
absl::StatusOr<v1::Plan> PlanJobFor(const Caller& caller, const v1::PlanJobRequest& request,
                                    Components& components, absl::FunctionRef<bool()> is_wanted);

}  // namespace lockstep
