#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "coordinator/api/components.h"

namespace lockstep {

// Checks that a new job can store its checkpoints, of which `bytes` has each run's size, or is
// empty if they are unknown. It returns ResourceExhausted if one checkpoint of each run would not
// fit, FailedPrecondition if the object store refuses uploads, and otherwise warnings.
absl::StatusOr<std::vector<std::string>> CheckRoomForCheckpoints(const v1::Job& job,
                                                                 std::span<const int64_t> bytes,
                                                                 Components& components);

}  // namespace lockstep
