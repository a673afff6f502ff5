#pragma once

#include "absl/status/status.h"
#include "worker/options.h"

namespace lockstep {

// Works for the coordinator until the worker is told to stop or is removed, and registers again
// whenever its lease ends. SIGTERM lets its runs save and move first. SIGINT, or a second signal,
// stops it at once.
absl::Status ServeWorker(const WorkerOptions& options);

}  // namespace lockstep
