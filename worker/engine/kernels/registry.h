// Joins the kernels of a device to the engine, which is compiled once for all builds.
#pragma once

#include <c10/core/DeviceType.h>

#include <array>

#include "worker/engine/kernels/gpu_kernels.h"

namespace lockstep {

// Null for the CPU. The CUDA build sets that of CUDA as the program loads.
inline const GpuKernels*& GpuKernelsOf(c10::DeviceType type) {
  static std::array<const GpuKernels*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> kernels = {};
  return kernels.at(static_cast<size_t>(type));
}

}  // namespace lockstep
