// Lets a build register a device's kernels as the program loads. The rest of the engine is
// therefore compiled once for both the CPU and the CUDA build.
#pragma once

#include <c10/core/DeviceType.h>

#include <array>

#include "worker/engine/kernels/gpu_kernels.h"

namespace lockstep {

// The kernels that are registered for a device type. The entry of the CPU is null.
inline const GpuKernels*& GpuKernelsOf(c10::DeviceType type) {
  static std::array<const GpuKernels*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> kernels = {};
  return kernels.at(static_cast<size_t>(type));
}

}  // namespace lockstep
