#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "common/formats/stripe.h"
#include "worker/engine/mesh/mesh.h"
#include "worker/engine/mesh/moves.h"

namespace lockstep {

// What one mesh axis does with a tensor. Axes apply in order, each to what the earlier ones left.
struct Placement {
  enum Reduction : uint8_t { kSum, kAverage, kMin, kMax };

  static Placement Replicate() { return {}; }
  // Coordinate i holds [borders[i], borders[i + 1]) of `dim`, as far as that reaches. Without
  // borders, blocks have ⌈n/m⌉ indices. A block may be empty.
  static Placement Shard(int dim, std::vector<int64_t> borders = {}) {
    return {.dim = dim, .borders = std::move(borders)};
  }
  // Applies after all other axes, as FSDP does over tensor parallelism.
  static Placement ShardLast(int dim) { return {.dim = dim, .is_last = true}; }
  // Each rank holds a full-size term of a reduction.
  static Placement Partial(Reduction reduction = kSum) { return {.reduction = reduction}; }

  bool operator==(const Placement&) const = default;

  std::optional<int> dim = {};
  std::vector<int64_t> borders = {};
  bool is_last = false;
  std::optional<Reduction> reduction = {};
};

// Consecutive elements of a tensor in its row-major order, or of a slice of it.
struct Run {
  // As runs of the tensor itself.
  std::vector<Run> Unstriped() const;

  int64_t first = 0;
  at::Tensor values;  // 1-D, and a view of the local block.
  std::optional<Stripe> stripe = {};
};

// A global shape, a placement per mesh axis, and this rank's contiguous block. A rank outside the
// mesh has a block with no elements.
class DistributedTensor {
 public:
  using Placements = std::vector<Placement>;

  // `local` must have the block's shape.
  DistributedTensor(Mesh mesh, std::vector<int64_t> shape, Placements placements, at::Tensor local);
  // With an uninitialised block: on the mesh's device, or without storage if `options` say meta.
  DistributedTensor(Mesh mesh, std::vector<int64_t> shape, Placements placements,
                    const at::TensorOptions& options);
  // With the values that `whole` has on the mesh's first rank. Collective.
  static DistributedTensor Distribute(const at::Tensor& whole, const Mesh& mesh,
                                      const Placements& placements);

  const Mesh& mesh() const { return mesh_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  const Placements& placements() const { return placements_; }
  const at::Tensor& local() const { return local_; }
  // Where the block starts in each dim.
  const std::vector<int64_t>& offsets() const { return offsets_; }
  // Numbers the distinct blocks row-major over the tensor's dims. Replicas share a number.
  int64_t ShardIndex() const;

  // Tensors that are laid out as this one: with the given block, or a new one on the mesh's device.
  DistributedTensor WithLocal(at::Tensor local) const {
    return {mesh_, shape_, placements_, std::move(local)};
  }
  DistributedTensor Allocated() const {
    return {mesh_, shape_, placements_, at::TensorOptions(local_.dtype())};
  }

  // The same value under other placements. Collective, and differentiable to any order. Gradients
  // of a replicated or partial tensor are taken to be alike on all ranks; see LocalForOwnUse.
  DistributedTensor Redistribute(const Placements& target) const;
  at::Tensor Whole() const { return Redistribute(Placements(placements_.size())).local(); }
  // The block, for ranks that each compute something else from it: backward sums their gradients
  // along the axes that do not shard it.
  at::Tensor LocalForOwnUse() const;

  // The block, as few runs as there can be.
  std::vector<Run> Runs() const;
  // The part of the block that this rank answers for. Replicas divide each run between them, at
  // multiples of kBlock from its start, so over the mesh every element appears once.
  std::vector<Run> OwnRuns() const;

 private:
  // Sets `offsets_` and `cuts_`, and returns the block's shape.
  std::vector<int64_t> LocateBlock();
  // With one axis changed from or to Replicate.
  DistributedTensor Replicated(size_t axis) const;
  DistributedTensor Placed(size_t axis, const Placement& placement) const;

  Mesh mesh_;
  std::vector<int64_t> shape_;
  Placements placements_;
  std::vector<int64_t> offsets_;
  std::vector<Cut> cuts_;  // By axis, for those that shard.
  at::Tensor local_;
};

// The axes, in the order in which their placements apply.
std::vector<size_t> OrderOf(const DistributedTensor::Placements& placements);

}  // namespace lockstep
