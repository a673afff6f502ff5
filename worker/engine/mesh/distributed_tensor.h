#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "worker/engine/mesh/mesh.h"

namespace lockstep {

// What one mesh axis does with a tensor. Axes apply in order, each to what the earlier ones left.
struct Placement {
  static Placement Replicate() { return {}; }
  // Coordinate i holds [borders[i], borders[i + 1]) of `dim`, as far as that reaches. Without
  // borders, blocks have ⌈n/m⌉ indices. A block may be empty.
  static Placement Shard(int dim, std::vector<int64_t> borders = {}) {
    return {dim, std::move(borders)};
  }

  std::optional<int> dim;
  std::vector<int64_t> borders;
};

// Consecutive elements of a tensor, in its global row-major order.
struct Run {
  int64_t first = 0;
  at::Tensor values;  // 1-D, and a view of the local block.
};

// A global shape, a placement per mesh axis, and this rank's contiguous block.
class DistributedTensor {
 public:
  // `mesh` must outlive the tensor, and `local` must have the block's shape.
  DistributedTensor(const Mesh& mesh, std::vector<int64_t> shape, std::vector<Placement> placements,
                    at::Tensor local);
  // With an uninitialised block on the mesh's device.
  DistributedTensor(const Mesh& mesh, std::vector<int64_t> shape, std::vector<Placement> placements,
                    at::ScalarType dtype);

  const std::vector<int64_t>& shape() const { return shape_; }
  const at::Tensor& local() const { return local_; }
  // Where the block starts in each dim.
  const std::vector<int64_t>& offsets() const { return offsets_; }

  // A tensor that is laid out as this one.
  DistributedTensor WithLocal(at::Tensor local) const {
    return {*mesh_, shape_, placements_, std::move(local)};
  }

  // The block, as few runs as there can be.
  std::vector<Run> Runs() const;
  // The part of the block that this rank answers for. Replicas divide each run between them, at
  // multiples of kBlock from its start, so over the mesh every element appears once.
  std::vector<Run> OwnRuns() const;

 private:
  // Sets `offsets_` and returns the block's shape.
  std::vector<int64_t> LocateBlock();

  const Mesh* mesh_;
  std::vector<int64_t> shape_;
  std::vector<Placement> placements_;
  std::vector<int64_t> offsets_;
  at::Tensor local_;
};

}  // namespace lockstep
