#pragma once

#include <thread>

#include "lockstep/v1/worker_service.pb.h"
#include "worker/storage_link.h"
#include "worker/worker_context.h"

namespace lockstep {

// Checks one job against its files on a thread of its own, and reports the outcome to the
// coordinator. It serves every submission that the client has not checked itself.
class Checker {
 public:
  // `context` must outlive the checker.
  Checker(const WorkerContext& context, const v1::Check& check);
  // Cancels the check, and waits until the rank program has ended.
  ~Checker() { link_.Close(); }

 private:
  absl::StatusOr<v1::Plan> Run(const WorkerContext& context, const v1::Check& check);

  StorageLink link_;
  std::jthread thread_;
};

}  // namespace lockstep
