// All that the rank asks of the CUDA runtime. A build without CUDA has no GPUs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// For each visible GPU, its model and the library versions on which its bits depend. If there is
// none, the error says why.
absl::StatusOr<std::vector<std::string>> DescribeGpus();

// Makes a GPU the current one, and turns off all that would make its results vary.
void SelectGpu(int index);

struct GpuBytes {
  int64_t peak_allocated = 0;
  int64_t allocated = 0;
  int64_t reserved = 0;
};
GpuBytes GpuMemory(int index);

}  // namespace lockstep
