// `lockstep check`, which judges a user's own training script. Our Python package does the work.
#pragma once

#include "client/arguments.h"

namespace lockstep {

inline constexpr int kDefaultCheckSteps = 8;
inline constexpr int kMaxCheckSteps = 200;

Command CheckCommand;

}  // namespace lockstep
