// Where the GPU kernels are tested: on a GPU, or from their source on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace lockstep {

// Runs `work` so that tensors on its device take the GPU kernels.
std::vector<at::Tensor> WithGpuKernels(
    const std::function<std::vector<at::Tensor>(at::Device)>& work);

// The elements of a large tensor. On a real GPU they are more than one grid takes at a time.
int64_t ManyElements();

}  // namespace lockstep
