// The device that a rank computes on, and the process-wide settings that make its results
// repeatable bit for bit.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

#include "absl/status/status.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// Part of the numerics identity. Raise it with every change to the bits that a job gives.
inline constexpr int kNumericsVersion = 9;

// Returns an error if OMP_NUM_THREADS is set and is not a whole number. With such a value, LLVM's
// OpenMP runtime hangs or runs out of memory, so call this before the first use of LibTorch.
absl::Status CheckThreadsVariable();

// Describes this host's CPU and each of its GPUs by their numerics identities. Devices with the
// same identity give the same bits.
v1::HostDevices DescribeDevices();

// Sets the process up for deterministic results with `threads` threads, and returns its device.
// `slot` is the GPU's index, and is ignored on the CPU. Call it once, before the first tensor is
// made.
c10::Device OpenDevice(v1::Device kind, int slot, int threads);

// Throws c10::OutOfMemoryError if any allocation has failed on the GPU, even one that the process
// survived. When a convolution's workspace does not fit, LibTorch silently falls back to another
// cuDNN algorithm, which gives other bits.
void CheckNoFallback(c10::Device device);

struct MemoryUse {
  // The process's resident memory on the CPU, or what LibTorch has reserved on a GPU.
  int64_t total_bytes = 0;
  // The part that tensors hold.
  int64_t tensor_bytes = 0;
};

MemoryUse PeakMemory(c10::Device device);
MemoryUse CurrentMemory(c10::Device device);

}  // namespace lockstep
