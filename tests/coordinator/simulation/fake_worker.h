// The state of a simulated worker. FakeFleet and FakeTraining act on it.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "common/spec/failure.h"
#include "tests/coordinator/simulation/fake_coordinator.h"

namespace lockstep::simulation {

// A worker's ranks of one attempt.
struct FakeRanks {
  v1::Assignment assignment;
  bool alive = true;
  // The last finished step. It is set once the ranks have loaded their state.
  std::optional<int> step = {};
  uint64_t weights = 0;
  // What has not been sent yet.
  v1::Report queued = {};
  // What was sent and has not been acknowledged.
  std::optional<v1::ReportAttemptRequest> unacknowledged = {};
  int64_t sequence = 0;

  // Ends the ranks, with a failure of this kind if one is given.
  void End(std::optional<v1::Failure::Kind> kind) {
    if (!std::exchange(alive, false)) return;
    if (kind)
      (*queued.add_failures() = MakeFailure(*kind, "fault")).set_rank(assignment.ranks(0).rank());
    queued.set_released(true);
  }
};

struct FakeWorker {
  v1::Worker facts;
  bool is_up = true;
  // A network partition separates it from the coordinator.
  bool is_cut_off = false;
  bool is_leaving = false;
  std::string lease = {};
  // When the worker itself takes its lease for lost.
  absl::Time expiry = {};
  std::optional<WorkerStream> stream = {};
  // The messages that are on their way down the stream.
  std::deque<v1::RegisterResponse> in_flight = {};
  // The cluster has named this worker among its changes, and no message has been sent since.
  bool needs_refresh = false;
  // By the attempt's id.
  std::map<std::string, FakeRanks> attempts = {};

  bool Reaches(const FakeCoordinator& coordinator) const {
    return coordinator.is_up() && is_up && !is_cut_off;
  }

  void LoseLease() {
    lease.clear();
    stream.reset();
    in_flight.clear();
    attempts.clear();
  }
};

}  // namespace lockstep::simulation
