#pragma once

#include <string>

#include "absl/status/status.h"
#include "common/lease.h"

namespace lockstep {

struct CoordinatorOptions {
  std::string listen;
  std::string state_dir;
  // Shared storage for checkpoints, if there is any.
  std::string checkpoint_dir;
  double lease_seconds = absl::ToDoubleSeconds(kDefaultLease);
  // If set, all workers are on this host and die with their clients, and the coordinator stops once
  // nobody holds a lock on this file.
  std::string users_file;
};

// Serves until it is told to stop.
absl::Status ServeCoordinator(const CoordinatorOptions& options);

}  // namespace lockstep
