#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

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
  // Has the worker fetch blocks of a shard of the checkpoint to restore, and returns their file.
  absl::StatusOr<std::string> FetchShard(int shard, const std::vector<int64_t>& blocks);
  // Tells the worker what the rank is doing, several times a second.
  [[noreturn]] void SendHeartbeats(const Activity& activity);

  // Adds the size of the run's checkpoint to the later heartbeats.
  void set_checkpoint_bytes(int64_t bytes) { checkpoint_bytes_ = bytes; }

  // The attempt's rendezvous store on the coordinator. It must not outlive the link.
  SharedKeys Keys();

 private:
  struct Stubs;

  std::string attempt_id_;
  int rank_;
  std::atomic<int64_t> checkpoint_bytes_ = 0;
  std::unique_ptr<Stubs> stubs_;
};

}  // namespace lockstep
