#pragma once

#include <string>

#include "absl/status/status.h"

namespace lockstep {

struct CoordinatorOptions {
  std::string listen;
  std::string state_dir;
  // If set, the coordinator stops once nobody holds a lock on this file.
  std::string users_file;
};

// Serves until it is told to stop.
absl::Status ServeCoordinator(const CoordinatorOptions& options);

}  // namespace lockstep
