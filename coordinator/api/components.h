#pragma once

#include <atomic>
#include <optional>

#include "common/daemon/certificate.h"
#include "coordinator/api/access_control.h"
#include "coordinator/api/job_checks.h"
#include "coordinator/api/shared_cluster.h"

namespace lockstep {

// What the services and the pages of a coordinator share. All of it must outlive them.
struct Parts {
  JobStore& store;
  Storage& storage;
  Rendezvous& rendezvous;
  Gate& gate;
  Feeds& feeds;
  SharedCluster& cluster;
  Checks& checks;
  // Null without TLS.
  const Certificate* certificate;
  // For how long finished jobs are kept, if not for ever.
  std::optional<absl::Duration> retention;
  int64_t max_upload_bytes;
  // From then on, a stream that ends is the coordinator's doing, and its worker keeps its lease.
  std::atomic<bool> is_closing = false;
};

}  // namespace lockstep
