// What the tests of meshes and sessions share.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "tests/engine/ranks.h"
#include "worker/engine/mesh/random.h"
#include "worker/engine/train/session.h"

namespace lockstep {

using Placements = DistributedTensor::Placements;

inline const Placement kWhole = Placement::Replicate();

inline at::Tensor RandomTensor(at::IntArrayRef shape, uint64_t seed, double deviation = 1) {
  const at::Tensor values = at::empty(shape);
  Random(seed).Fill(values, {Distribution::kNormal, 0, deviation});
  return values;
}

// An initial value that gives the elements of `values`.
inline InitialValue CopyOf(const at::Tensor& values) {
  return ElementReader([flat = values.detach().reshape(-1)](int64_t first, int64_t count) {
    return absl::StatusOr<at::Tensor>(flat.narrow(0, first, count));
  });
}

// Puts the ranks' shares of a tensor together. An element with two owners comes out doubled, and
// one with none as 0.
inline at::Tensor Assemble(const Mesh& mesh, const Share& share, at::IntArrayRef shape) {
  const at::Tensor whole = at::zeros(shape);
  for (const ElementRange& range : share) {
    for (const ElementRange& part : range.Unstriped())
      whole.view(-1).narrow(0, part.first, part.values.numel()).add_(part.values);
  }
  mesh.world().AllReduce(whole).Wait();
  return whole;
}

}  // namespace lockstep
