#pragma once

#include <atomic>
#include <optional>

#include "common/daemon/certificate.h"
#include "coordinator/api/access_control.h"
#include "coordinator/api/job_checks.h"
#include "coordinator/api/rendezvous.h"
#include "coordinator/api/shared_cluster.h"

namespace lockstep {

// The objects that the coordinator's services and pages share. They must outlive those services.
struct Components {
  Stores& stores;
  FileStore& files;
  Janitor& janitor;
  Rendezvous& rendezvous;
  AccessControl& access;
  StateStreams& streams;
  SharedCluster& cluster;
  JobChecks& checks;
  // Null without TLS.
  const Certificate* certificate;
  // How long finished jobs are kept. Without a value they are kept for ever.
  std::optional<absl::Duration> retention;
  int64_t max_upload_bytes;
  // The coordinator's --storage and --lease.
  std::string storage;
  absl::Duration lease;
  // Set once the coordinator shuts down. A worker whose stream ends after that keeps its lease.
  std::atomic<bool> is_closing = false;
};

}  // namespace lockstep
