#pragma once

#include <cstddef>

namespace lockstep::dry_gpu {

// Memory that is not allocated on the thread's device is a finding. It needs the Lock.
void CheckOnDevice(const void* begin, size_t bytes, const char* user);

// Makes this thread's next copy to the host start with these bytes. All else reads as zeros.
void SetNextRead(const void* value, size_t bytes);

}  // namespace lockstep::dry_gpu
