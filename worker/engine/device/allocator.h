// Memory for CPU tensors. The C library returns large blocks to the system at once, so every step
// would fault its activations in again; mimalloc keeps them for the next step.
#pragma once

#include <cstdint>

namespace lockstep {

// Call before the first tensor is made.
void InstallCpuAllocator();

// The most bytes that CPU tensors have held at once.
int64_t PeakCpuTensorBytes();
int64_t CpuTensorBytes();

}  // namespace lockstep
