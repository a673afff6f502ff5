#pragma once

#include <algorithm>

namespace lockstep {

// A twin covers at most this many steps.
inline constexpr int kTwinSteps = 20;

// Whether a run that takes sketches, and has `steps` steps in all, takes them at `step`. It does at
// every step that a twin covers, and at up to 40 evenly spaced steps that end with the last.
inline bool IsSketched(int step, int steps) {
  return step <= kTwinSteps || (steps - step) % std::max(1, (steps - 1) / kTwinSteps) == 0;
}

}  // namespace lockstep
