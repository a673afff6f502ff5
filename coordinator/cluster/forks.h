// Checks a request for a fork, and builds its job. These functions touch no state.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/checkpoint_store.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

struct Fork {
  // The queued job, with no id.
  v1::Job job;
  // The first checkpoint of each run, which has the shards of the parent's.
  std::vector<SavedCheckpoint> starts;
};

// Returns the fork that goes on from `saved`, a checkpoint of the parent's run number `run`.
// InvalidArgument names each field that the fork may not change. FinishFork must follow.
absl::StatusOr<Fork> AdmitFork(const v1::ForkJobRequest& request, const v1::Job& parent, int run,
                               const SavedCheckpoint& saved);

// Turns the `epochs` of each run into steps, and warns of a jump in its learning rate. `plan` is
// the estimate of the fork's runs, which is needed only if one has `epochs`.
absl::Status FinishFork(const v1::JobSpec& parent, const v1::Plan& plan, Fork& fork);

// Whether `job` was made by a request with the same content as this one.
bool IsRepeat(const v1::ForkJobRequest& request, const v1::Job& job);

}  // namespace lockstep
