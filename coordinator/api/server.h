#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/net/lease.h"

namespace lockstep {

struct CoordinatorOptions {
  std::string listen;
  std::string state_dir;
  // Each is empty if it is not given.
  std::string http;
  std::string tls_cert;
  std::string tls_key;
  std::string admin_token_file;
  std::string worker_token_file;
  bool insecure = false;
  double calls_per_second = 500;
  int64_t max_upload_bytes = 1'000'000'000'000;
  std::optional<absl::Duration> retention;
  absl::Duration upload_grace = absl::Hours(24);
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
