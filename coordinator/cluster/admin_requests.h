#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/cluster/state.h"

namespace lockstep {

// The part of a Cluster that lists and changes teams and workers. The methods return the errors
// that the RPCs of the same names document. They do not check who is asking.
class AdminRequests {
 public:
  explicit AdminRequests(ClusterState& state) : state_(state) {}

  // Returns the teams that have settings or hold slots, by name.
  std::vector<v1::Team> ListTeams() const;
  v1::Team GetTeam(const std::string& name) const { return state_.teams.Get(name); }
  absl::Status SetTeam(const v1::Team& team);

  // Returns the connected workers, by name.
  std::vector<v1::Worker> ListWorkers() const;
  bool IsConnected(const std::string& name) const;
  // The worker gets no new ranks, and keeps those that it has.
  absl::StatusOr<v1::Worker> CordonWorker(const std::string& name);
  // The worker gets no new ranks, and its runs save a checkpoint and move.
  absl::StatusOr<v1::Worker> DrainWorker(const std::string& name);
  // Undoes both, and ends the quarantine of its slots. The worker need not be connected.
  absl::StatusOr<v1::Worker> UncordonWorker(const std::string& name);
  // Forgets a worker that has no ranks, and tells it to exit.
  absl::Status RemoveWorker(const std::string& name);

 private:
  // Lets a change to a connected worker's record take effect, and returns the worker.
  v1::Worker ReconcileWorker(const std::string& name);
  absl::StatusOr<v1::Worker> ReplaceRecord(const v1::WorkerRecord& record);

  ClusterState& state_;
};

}  // namespace lockstep
