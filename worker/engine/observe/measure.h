// Norms and fingerprints of tensors that are spread over ranks. Nothing is gathered, and the
// results do not depend on the spread, provided that runs begin on multiples of kBlock. All are
// collective.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/engine/mesh/distributed_tensor.h"

namespace lockstep {

// The elements of a tensor that this rank answers for.
using Share = std::vector<Run>;

// The L2 norm of all the tensors together, as one fp64 on the mesh's device. The host does not wait
// for it.
at::Tensor TotalNorm(const Mesh& mesh, std::span<const Share> tensors);

// That of each tensor.
std::vector<double> Norms(const Mesh& mesh, std::span<const Share> tensors);

struct Measurement {
  uint64_t fingerprint = 0;
  double norm = 0;
};

struct Measurements {
  std::vector<Measurement> tensors;
  // What each rank's elements add to all the fingerprints.
  std::vector<uint64_t> by_rank;
};

Measurements Measure(const Mesh& mesh, std::span<const Share> tensors);

// A row of kSketchSize sums for each tensor, on the CPU.
at::Tensor Sketches(const Mesh& mesh, std::span<const Share> tensors);

}  // namespace lockstep
