// Everything that a rank asks of the CUDA runtime, behind an interface that needs no CUDA header.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

// The statistics of LibTorch's allocator for one GPU.
struct GpuBytes {
  int64_t peak_allocated = 0;
  int64_t peak_reserved = 0;
  int64_t allocated = 0;
  int64_t reserved = 0;
  // How many allocations have failed.
  int64_t failures = 0;
};

// The host's GPUs. This base class is the implementation for a build without CUDA: it finds no GPU,
// and the methods that need one throw.
class Gpus {
 public:
  virtual ~Gpus() = default;

  // Describes each visible GPU by its model, and by the libraries and settings on which its bits
  // depend. If there is no GPU, the error says why.
  virtual absl::StatusOr<std::vector<std::string>> Describe() const;

  // Names the newest CUDA version that the driver supports, and NCCL's version.
  virtual std::string DescribeSoftware() const { return ""; }

  // Makes a GPU the current one, and turns off every feature that would make its results vary.
  virtual void Select(int index) const;

  // Captures the kernels that `work` queues as a CUDA graph, without running them, and returns a
  // function that launches the graph. The memory that `work` used stays in the graph's pool for as
  // long as that function exists.
  virtual std::function<void()> Capture(const std::function<void()>& work) const;

  virtual GpuBytes Memory(int index) const;
};

// The implementation in use. The CUDA build replaces it as the program loads.
const Gpus*& HostGpus();

}  // namespace lockstep
