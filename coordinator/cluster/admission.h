// Checks the requests that queue a job, and builds the job. These functions touch no state; a new
// job takes only its creation time and, if it has none, a random seed from outside.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/admin_service.pb.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// The limit on a request for a job, and on the job that it makes.
inline constexpr size_t kMaxJobBytes = 2 << 20;

// Returns the queued job that a request describes, with a seed and resolved runs but no id.
// For a fork, `start_step` is the step of its checkpoint.
absl::StatusOr<v1::Job> AdmitNewJob(const v1::CreateJobRequest& request, int start_step = 0);

// Returns a warning for the run that goes on after `step`, which had the learning rate `last`, if
// its own schedule has another rate there or lets it learn nothing more. Otherwise it returns "".
std::string RateWarning(const v1::JobSpec& after, int step, double last);

// Returns a finished job queued again, with the request's changes. Its cut stays as it is.
absl::StatusOr<v1::Job> AdmitResumedJob(v1::Job job, const v1::ResumeJobRequest& request);

// Returns the key under which a request is recognised when it is repeated. That is its request id,
// made distinct from those of other teams, or "" if it has none.
std::string RequestKey(const v1::CreateJobRequest& request);

// Whether `job` was made by a request with the same content as this one.
bool IsRepeat(const v1::CreateJobRequest& request, const v1::Job& job);

// Turns the result of looking up one of a job's inputs into the request's error. OK stays OK.
absl::Status InputError(const v1::InputFile& input, const absl::Status& found);

// Returns PermissionDenied if a run asks for a priority or a data root that the team may not use.
absl::Status CheckTeamLimits(const v1::Team& team, const v1::JobSpec& run);

}  // namespace lockstep
