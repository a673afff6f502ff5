// All that the rank asks of the CUDA runtime.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

struct GpuBytes {
  int64_t peak_allocated = 0;
  int64_t peak_reserved = 0;
  int64_t allocated = 0;
  int64_t reserved = 0;
  // How many allocations have failed.
  int64_t failures = 0;
};

// This class itself stands for a build without CUDA, which has no GPUs.
class Gpus {
 public:
  virtual ~Gpus() = default;

  // For each visible GPU, its model and the libraries and settings on which its bits depend. If
  // there is none, the error says why.
  virtual absl::StatusOr<std::vector<std::string>> Describe() const;

  // The newest CUDA that the driver supports, and NCCL's version.
  virtual std::string DescribeSoftware() const { return ""; }

  // Makes a GPU the current one, and turns off all that would make its results vary.
  virtual void Select(int index) const;

  // Records the kernels that `work` queues as a CUDA graph, without running them, and returns a
  // function that queues them all. The graph's pool keeps the memory of `work` while that lives.
  virtual std::function<void()> Record(const std::function<void()>& work) const;

  virtual GpuBytes Memory(int index) const;
};

// The CUDA build sets it as the program loads.
const Gpus*& HostGpus();

}  // namespace lockstep
