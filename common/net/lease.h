// The protocol version and the time limits that a worker and its coordinator agree on.
#pragma once

#include <chrono>
#include <cstdint>

#include "absl/time/time.h"

namespace lockstep {

// Rises with every change to the WorkerService that an earlier worker could not follow.
inline constexpr int kWorkerProtocol = 3;

// A coordinator also serves workers of this protocol, unless it uses object storage.
inline constexpr int kOldestWorkerProtocol = 2;

// A worker and its coordinator give each other up after this much silence, unless the coordinator's
// --lease states another time.
inline constexpr absl::Duration kDefaultLease = absl::Seconds(10);
// Heartbeats are most of a large cluster's calls, so there should be few. But the fewer there are,
// the shorter the outage that a worker is sure to survive.
inline constexpr int kHeartbeatsPerLease = 5;

// A rank that takes longer than this to load or save its state has stalled. The time allows for all
// ranks to share 50 MB/s.
inline absl::Duration TransferLimit(int64_t checkpoint_bytes) {
  return absl::Hours(2) + absl::Seconds(checkpoint_bytes / 50'000'000);
}

// A clock for deadlines, which setting the date does not move. Its origin is arbitrary.
inline absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

}  // namespace lockstep
