#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "common/formats/stripe.h"
#include "worker/engine/mesh/mesh.h"
#include "worker/engine/mesh/moves.h"

namespace lockstep {

// How one mesh axis distributes a tensor, as in PyTorch's DTensor. The axes apply in order: each
// divides the block that the earlier ones left.
struct Placement {
  enum Reduction : uint8_t { kSum, kAverage, kMin, kMax };

  static Placement Replicate() { return {}; }
  // The rank at coordinate i holds indices [borders[i], borders[i + 1]) of `dim`, clipped to its
  // length. Without `borders`, a dim of n indices on m ranks has blocks of ⌈n/m⌉. A block may be
  // empty.
  static Placement Shard(int dim, std::vector<int64_t> borders = {}) {
    return {.dim = dim, .borders = std::move(borders)};
  }
  // Shards after all other axes have, as FSDP does on top of tensor parallelism.
  static Placement ShardLast(int dim) { return {.dim = dim, .is_last = true}; }
  // Each rank holds a full-size term, and the tensor is the reduction of those terms.
  static Placement Partial(Reduction reduction = kSum) { return {.reduction = reduction}; }

  bool operator==(const Placement&) const = default;

  std::optional<int> dim = {};
  std::vector<int64_t> borders = {};
  bool is_last = false;
  std::optional<Reduction> reduction = {};
};

// Elements that are consecutive in the row-major order of a tensor or, if `stripe` is set, of that
// slice of the tensor.
struct ElementRange {
  // The same elements as ranges of the whole tensor.
  std::vector<ElementRange> Unstriped() const;

  int64_t first = 0;  // The position of the first element.
  at::Tensor values;  // 1-D, and a view of the local block.
  std::optional<Stripe> stripe = {};
};

// The name of ElementRange in programs written for earlier releases.
using Run = ElementRange;

// The elements of one tensor that a rank owns. Over the mesh, every element is in one rank's share.
using Share = std::vector<ElementRange>;

// A tensor that is spread over a mesh: its global shape, a placement for each mesh axis, and this
// rank's contiguous block. A rank outside the mesh has a block with no elements.
class DistributedTensor {
 public:
  using Placements = std::vector<Placement>;

  // `local` must have the block's shape.
  DistributedTensor(Mesh mesh, std::vector<int64_t> shape, Placements placements, at::Tensor local);
  // Allocates an uninitialised block on the mesh's device, or no storage if `options` name the meta
  // device.
  DistributedTensor(Mesh mesh, std::vector<int64_t> shape, Placements placements,
                    const at::TensorOptions& options);
  // Distributes the values that `whole` has on the mesh's first rank. Collective.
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

  // These give a tensor with this one's shape and placements: with the given block, or with a new,
  // uninitialised one on the mesh's device.
  DistributedTensor WithLocal(at::Tensor local) const {
    return {mesh_, shape_, placements_, std::move(local)};
  }
  DistributedTensor Allocated() const {
    return {mesh_, shape_, placements_, at::TensorOptions(local_.dtype())};
  }

  // Sets the block to its elements of `whole`, which has the global number of elements.
  void CopyBlockOf(const at::Tensor& whole) const;

  // Returns the same value under other placements. Collective, and differentiable to any order.
  // Gradients of a replicated or partial tensor are taken to be alike on all ranks; see
  // LocalForOwnUse.
  DistributedTensor Redistribute(const Placements& target) const;
  at::Tensor Whole() const { return Redistribute(Placements(placements_.size())).local(); }
  // Returns the block for a computation that differs from rank to rank, as in data parallelism.
  // Backward then all-reduces the gradient along the axes that do not shard the tensor.
  at::Tensor LocalForOwnUse() const;

  // The block, as the fewest possible ranges.
  std::vector<ElementRange> Ranges() const;
  // The part of the block that this rank owns. Replicas divide each range between them, at
  // multiples of kBlock from its start.
  Share OwnRanges() const;
  // The names of those two in programs written for earlier releases.
  std::vector<ElementRange> Runs() const { return Ranges(); }
  Share OwnRuns() const { return OwnRanges(); }

 private:
  // Sets `offsets_` and `cuts_`, and returns the block's shape.
  std::vector<int64_t> LocateBlock();
  // These change one axis to Replicate, and from it.
  DistributedTensor Replicated(size_t axis) const;
  DistributedTensor Placed(size_t axis, const Placement& placement) const;

  Mesh mesh_;
  std::vector<int64_t> shape_;
  Placements placements_;
  std::vector<int64_t> offsets_;
  std::vector<Cut> cuts_;  // By axis, for those that shard.
  at::Tensor local_;
};

// Returns the mesh's axes in the order in which their placements apply.
std::vector<size_t> OrderOf(const DistributedTensor::Placements& placements);

}  // namespace lockstep
