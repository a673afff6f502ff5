// What the spy, which sees LibTorch's operators, tells the stand-ins.
#pragma once

#include <cstddef>

#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {

STAND_IN bool DryGpuWatches();

// Adds the counts since the last call to the file PID.steps, and lets a fault that is due strike.
STAND_IN void DryGpuBeginStep(int step);

// `name` must live until the next call. Returns the one before.
STAND_IN const char* DryGpuSetOperator(const char* name);

// Gives the stream of this thread's last launch, or null, and puts `stream` in its place.
STAND_IN void* DryGpuSwapLaunch(void* stream);

STAND_IN void DryGpuTouch(void* stream, const void* begin, size_t bytes, bool writes);

STAND_IN void DryGpuSetNextRead(const void* value, size_t bytes);

}  // namespace lockstep::dry_gpu
