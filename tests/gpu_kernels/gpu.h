// What the tests of the GPU kernels run on. real.cc implements it with a GPU, and emulated.cc with
// the kernels' source compiled for the CPU.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>

namespace lockstep {

// Calls `work` with a device whose tensors go to the GPU kernels until the call returns.
void WithGpuKernels(const std::function<void(c10::Device)>& work);

// The size of a large tensor. On a real GPU it exceeds the number of threads in one grid.
int64_t ManyElements();

}  // namespace lockstep
