// The processor of this rank, and the settings of the process that keep its bits repeatable.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// Raise it with every change to the bits that a job gives.
inline constexpr int kNumericsVersion = 3;

// The numerics identity of this host's CPU and of each GPU.
v1::HostDevices DescribeDevices();

// Call once, before the first tensor is made.
c10::Device OpenDevice(v1::Device kind, int slot, int threads);

// When a workspace does not fit, LibTorch takes another of cuDNN's algorithms, with other bits.
// Throws c10::OutOfMemoryError if the process has survived any failed allocation on its GPU.
void CheckNoFallback(c10::Device device);

struct MemoryUse {
  int64_t total_bytes = 0;  // Resident on CPU, and reserved on a GPU.
  int64_t tensor_bytes = 0;
};

MemoryUse PeakMemory(c10::Device device);
MemoryUse CurrentMemory(c10::Device device);

}  // namespace lockstep
