#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/net/lease.h"

namespace lockstep {

// The coordinator's flags, which main.cc describes. A string is empty if its flag is not given.
struct CoordinatorOptions {
  std::string listen;
  std::string state_dir;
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
  std::string checkpoint_dir;
  std::string storage;
  double lease_seconds = absl::ToDoubleSeconds(kDefaultLease);
  // Set for a local cluster that `lockstep` starts by itself. All workers are then on this host and
  // end with their clients, and the coordinator stops once nobody holds a lock on this file.
  std::string users_file;
};

// Opens the state folder, recovers its jobs, and serves until a signal stops it.
absl::Status ServeCoordinator(const CoordinatorOptions& options);

}  // namespace lockstep
