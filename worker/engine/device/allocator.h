// The allocator of CPU tensors. The C library returns large blocks to the system as soon as they
// are freed, so every step would take page faults for its activations. mimalloc keeps the blocks
// for the next step.
#pragma once

#include <cstdint>

namespace lockstep {

// Makes LibTorch use this allocator. Call it before the first tensor is made.
void InstallCpuAllocator();

// The most bytes that CPU tensors have held at once.
int64_t PeakCpuTensorBytes();
// The bytes that CPU tensors hold at present.
int64_t CpuTensorBytes();

}  // namespace lockstep
