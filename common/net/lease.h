// The terms between a worker and its coordinator.
#pragma once

#include <chrono>

#include "absl/time/time.h"

namespace lockstep {

// Rises with every change to the WorkerService that an earlier worker could not follow.
inline constexpr int kWorkerProtocol = 2;

// The two give each other up after this much silence, unless the coordinator states another time.
inline constexpr absl::Duration kDefaultLease = absl::Seconds(10);
// Heartbeats are most of a large cluster's calls. With fewer, a worker would outlast less silence.
inline constexpr int kHeartbeatsPerLease = 5;

// A rank that loads or saves for longer has stalled.
inline constexpr absl::Duration kTransferLimit = absl::Hours(2);

// A clock for deadlines, which setting the date does not move. Its origin is arbitrary.
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace lockstep
