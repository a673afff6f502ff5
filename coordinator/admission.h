#pragma once

#include "absl/status/statusor.h"
#include "common/digest_store.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// Checks a request and makes its queued job, with an id, a seed and resolved runs.
absl::StatusOr<v1::Job> Admit(const v1::CreateJobRequest& request, const DigestStore& files);

// Whether `job` came from a request like this one.
bool IsRepeat(const v1::CreateJobRequest& request, const v1::Job& job);

}  // namespace lockstep
