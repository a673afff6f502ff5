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

  // Says whether the run should save and end.
  absl::StatusOr<bool> Report(const v1::Report& report);
  // The path of a shard of the restore point, whose digest the worker has checked.
  absl::StatusOr<std::string> FetchShard(const std::string& digest);
  // Tells the worker what the rank is doing, several times a second.
  [[noreturn]] void Pulse(const Activity& activity);

  // The attempt's store on the coordinator. It must not outlive the link.
  SharedKeys Keys();

 private:
  struct Stubs;

  std::string attempt_id_;
  int rank_;
  std::unique_ptr<Stubs> stubs_;
};

}  // namespace lockstep
