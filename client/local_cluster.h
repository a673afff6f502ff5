#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "common/io/subprocess.h"

namespace lockstep {

// Runs the real daemons on this host, for commands that are given no coordinator.
//
// All clients of one state folder share a coordinator, which the first of them starts. Each holds a
// shared lock on the file `users`. The coordinator stops by itself when no lock is left, however
// the clients ended. A client that runs a job also starts a worker of its own, which ends with it.
class LocalCluster {
 public:
  // Joins the state folder's coordinator, or starts it. Returns once it accepts connections.
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Join(const Path& state_dir);
  // Stops the worker. Unless other clients use the coordinator, it also waits for that to stop.
  ~LocalCluster();

  // The coordinator's address, which is valid only in this process.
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
