// Norms, fingerprints and sketches of tensors that are spread over ranks. Every function here is
// collective, and none all-gathers a tensor. Norms and fingerprints do not depend on the sharding,
// provided that each range begins on a multiple of kBlock.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/engine/mesh/distributed_tensor.h"

namespace lockstep {

// The L2 norm of all the tensors together, as one fp64 on the mesh's device. The host does not wait
// for it.
at::Tensor TotalNorm(const Mesh& mesh, std::span<const Share> tensors);

// The L2 norm of each tensor. The host waits for the result.
std::vector<double> Norms(const Mesh& mesh, std::span<const Share> tensors);

struct Measurement {
  uint64_t fingerprint = 0;
  double norm = 0;
};

struct Measurements {
  std::vector<Measurement> tensors;
  // For each rank, what its elements add to the sum of all the tensors' fingerprints.
  std::vector<uint64_t> by_rank;
};

// The fingerprint and the norm of each tensor.
Measurements Measure(const Mesh& mesh, std::span<const Share> tensors);

// Returns a CPU tensor with each tensor's sketch as a row of kSketchSize sums.
at::Tensor Sketches(const Mesh& mesh, std::span<const Share> tensors);

}  // namespace lockstep
