// All that the rank asks of the CUDA runtime. A build without CUDA has no GPUs.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// For each visible GPU, its model and the library versions on which its bits depend. If there is
// none, the error says why.
absl::StatusOr<std::vector<std::string>> DescribeGpus();

// The newest CUDA that the driver supports, and NCCL's version; empty in a build without CUDA.
std::string DescribeGpuSoftware();

// Makes a GPU the current one, and turns off all that would make its results vary.
void SelectGpu(int index);

// Records the kernels that `work` queues as a CUDA graph, without running them, and returns a
// function that queues them all. The tensors that `work` makes keep their memory while that lives.
std::function<void()> RecordOnGpu(const std::function<void()>& work);

struct GpuBytes {
  int64_t peak_allocated = 0;
  int64_t allocated = 0;
  int64_t reserved = 0;
};
GpuBytes GpuMemory(int index);

}  // namespace lockstep
