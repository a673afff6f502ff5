#pragma once

#include <cstddef>

namespace lockstep::dry_gpu {

// Reports a finding unless the bytes are allocated on the thread's device. The caller must hold a
// Lock.
void CheckOnDevice(const void* begin, size_t bytes, const char* user);

// Makes this thread's next copy to the host start with these bytes. All other device memory reads
// as zeros.
void SetNextRead(const void* value, size_t bytes);

}  // namespace lockstep::dry_gpu
