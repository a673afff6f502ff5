#pragma once

#include "absl/status/status.h"
#include "worker/options.h"

namespace lockstep {

// Works for the coordinator, rejoining it whenever the lease ends, until it is told to stop or is
// removed. SIGTERM lets its runs save and move first; SIGINT, or a second signal, does not.
absl::Status ServeWorker(const WorkerOptions& options);

}  // namespace lockstep
