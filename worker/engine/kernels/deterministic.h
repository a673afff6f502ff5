#pragma once

#include <c10/core/DispatchKey.h>

namespace lockstep {

// On CUDA, LibTorch's kernels for some common operators add with atomics, in an order that varies:
// the 2-D NLL loss, and the backward of adaptive and 3-D pooling, of interpolation and of padding.
// This replaces them, for the device of `key`, with compositions of deterministic operators.
// The replacement lasts until the process ends.
void InstallDeterministicKernels(c10::DispatchKey key);

}  // namespace lockstep
