// Checks the requests that queue a job. Pure functions, but for the seed and the date.
#pragma once

#include "absl/status/statusor.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// Makes a request's queued job, with a seed and resolved runs but no id.
absl::StatusOr<v1::Job> Admit(const v1::CreateJobRequest& request);

// Its request id, set apart from those of other teams; empty if it has none.
std::string RequestKey(const v1::CreateJobRequest& request);

// The error of a request for which looking up an input gave `found`.
absl::Status MissingInput(const v1::InputFile& input, const absl::Status& found);

// Whether `job` came from a request like this one.
bool IsRepeat(const v1::CreateJobRequest& request, const v1::Job& job);

// Returns a finished job queued again. Its cut stays as it is.
absl::StatusOr<v1::Job> Readmit(v1::Job job, const v1::ResumeJobRequest& request);

}  // namespace lockstep
