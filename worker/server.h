#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"

namespace lockstep {

// Empty values mean the defaults that `lockstep-worker --help` states.
struct WorkerOptions {
  std::string coordinator;
  std::string state_dir;
  std::string cache_dir;
  std::string name;
  std::string address;
  std::string device;
  std::optional<int> slots;
};

// Works for the coordinator, rejoining it whenever the lease ends, until told to stop. SIGTERM lets
// its runs save and move first; SIGINT, or a second signal, does not.
absl::Status ServeWorker(const WorkerOptions& options);

}  // namespace lockstep
