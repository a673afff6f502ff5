#pragma once

#include "absl/time/time.h"

namespace lockstep {

// A worker and the coordinator give each other up after this much silence.
inline constexpr absl::Duration kLease = absl::Seconds(10);
inline constexpr absl::Duration kHeartbeatPeriod = absl::Seconds(1);

}  // namespace lockstep
