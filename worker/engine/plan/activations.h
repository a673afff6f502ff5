// Estimates the memory that autograd holds, from shapes and from what operators are known to save.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/graph/call.h"
#include "worker/engine/graph/flow.h"

namespace lockstep {

// The bytes that one unit needs, beyond those that are held when its forward or backward begins.
struct UnitMemory {
  // The size of its outputs, which are all that it keeps if it is recomputed.
  int64_t outputs = 0;
  int64_t forward_peak = 0;
  // What it keeps from its forward to its backward.
  int64_t kept = 0;
  // The peak of its backward, including the gradients of its parameters.
  int64_t backward_peak = 0;
};

// Takes the meta tensors of one micro-batch's values, and returns them with a 16-bit dtype wherever
// autocast would give one. `narrow` lists the parameters that are all-gathered in 16 bits.
Values UnderAutocast(const Graph& graph, Values shapes, const std::vector<int>& narrow);

enum class Kernels : uint8_t { kCpuVendor, kPortable, kGpu };

// The number of ranks that divide the experts, and the size of their ExpertPeers::sums.
struct ExpertSharing {
  int ranks = 1;
  int64_t sums = 1;
};

// Returns an estimate for each unit. With `has_autocast`, `shapes` must come from UnderAutocast.
std::vector<UnitMemory> EstimateActivations(const Graph& graph, const Flow& flow,
                                            const Values& shapes, bool has_autocast,
                                            Kernels kernels = Kernels::kCpuVendor,
                                            ExpertSharing peers = {});

}  // namespace lockstep
