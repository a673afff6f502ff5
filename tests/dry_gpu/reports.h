// What the spy, which sees LibTorch's operators, tells the stand-ins.
#pragma once

#include <cstddef>

#include "tests/dry_gpu/settings.h"

namespace lockstep::dry_gpu {

// Whether the spy should look at the operators' tensors.
STAND_IN bool DryGpuWatches();

// Appends the counts since the last call to the file PID.steps, and injects the fault that is due
// in `step`, if there is one.
STAND_IN void DryGpuBeginStep(int step);

// Names the operator that this thread runs, and returns the previous name. `name` must live until
// the next call.
STAND_IN const char* DryGpuSetOperator(const char* name);

// Returns the stream of this thread's last launch, or null, and puts `stream` in its place.
STAND_IN void* DryGpuSwapLaunch(void* stream);

STAND_IN void DryGpuTouch(void* stream, const void* begin, size_t bytes, bool writes);

STAND_IN void DryGpuSetNextRead(const void* value, size_t bytes);

}  // namespace lockstep::dry_gpu
