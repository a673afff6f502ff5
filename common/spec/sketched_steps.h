#pragma once

#include <algorithm>

namespace lockstep {

// A twin covers at most this many steps.
inline constexpr int kTwinSteps = 20;

// Whether a run of `steps` that takes sketches does so at this one: at each that a twin covers, and
// at 20 more.
inline bool IsSketched(int step, int steps) {
  return step <= kTwinSteps || (steps - step) % std::max(1, (steps - 1) / kTwinSteps) == 0;
}

}  // namespace lockstep
