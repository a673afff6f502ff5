#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "common/io/subprocess.h"

namespace lockstep {

// Real daemons on this host, for commands that are given no coordinator.
//
// All clients of one state folder share a coordinator. Each holds a shared lock on the file
// `users`, the first starts the coordinator, and it stops by itself when no lock is left, however
// the clients ended. A client that runs a job starts a worker of its own, which dies with it.
class LocalCluster {
 public:
  // Returns once the coordinator answers.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Join(const Path& state_dir);
  // Stops the worker and, unless others use it, waits for the coordinator to stop.
  ~LocalCluster();

  // Valid in this process only.
  std::string address() const;

  // Starts the worker and does not wait for it.
  absl::Status StartWorker(int slots, v1::Device device, std::span<const std::string> data_roots);
  // Returns the worker's name once it has registered.
  absl::StatusOr<std::string> AwaitWorker(Connection& connection);

 private:
  LocalCluster() = default;
  absl::Status StartCoordinator();
  Path WorkerFolder() const { return state_dir_ / "workers" / worker_name_; }

  Path state_dir_;
  File folder_;
  File users_;
  std::optional<Subprocess> coordinator_;
  std::optional<Subprocess> worker_;
  std::string worker_name_;
  File worker_log_;
};

}  // namespace lockstep
