#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "lockstep/v1/report.pb.h"
#include "worker/engine/comm/activity.h"
#include "worker/engine/comm/shared_keys.h"

namespace lockstep {

// A rank's calls to its worker, over the socket that it inherits. Thread-safe.
class WorkerLink {
 public:
  WorkerLink(std::string attempt_id, int rank);
  ~WorkerLink();

  // Sends a report, and returns whether the run should save and stop.
  absl::StatusOr<bool> Report(const v1::Report& report);
  // Returns the local path of a shard of the checkpoint to restore. The worker has checked its
  // digest.
  absl::StatusOr<std::string> FetchShard(const std::string& digest);
  // Tells the worker what the rank is doing, several times a second.
  [[noreturn]] void SendHeartbeats(const Activity& activity);

  // The attempt's rendezvous store on the coordinator. It must not outlive the link.
  SharedKeys Keys();

 private:
  struct Stubs;

  std::string attempt_id_;
  int rank_;
  std::unique_ptr<Stubs> stubs_;
};

}  // namespace lockstep
