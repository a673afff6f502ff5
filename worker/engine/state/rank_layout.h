#pragma once

#include <vector>

#include "worker/engine/graph/flow.h"
#include "worker/engine/mesh/mesh.h"
#include "worker/engine/partition/partition.h"
#include "worker/engine/schedule/schedule.h"

namespace lockstep {

// Which piece of a model and of a batch one rank works on. It does not change during training.
//
// Two numberings of the model's tensors are in use. An *index* is a position in the state of the
// whole model's graph. An *entry* is a position in the state of the rank's graph, which has one
// entry for each of the rank's slices of a tensor.
struct RankLayout {
  // `mesh` has the axes of mesh/axes.h, and `part` is this rank's. `stages` holds the first unit of
  // each pipeline stage, and then the number of units. `whole` must outlive the layout.
  RankLayout(const Mesh& mesh, const Graph& whole, Part part, const Deal& deal,
             const std::vector<int>& stages, PerAxis<int> slices);
  RankLayout(const RankLayout&) = delete;
  RankLayout& operator=(const RankLayout&) = delete;

  int IndexOf(int entry) const { return part.origins[entry].index; }
  // The slices along an axis, and the ranks that divide them. The first call is collective.
  Slices SlicesAlong(CutAxis axis) const;
  // Ranks that differ only along the pipeline, tensor and spatial axes run the same micro-batches.
  // This is true on exactly one of them, which reports those micro-batches' inputs and losses.
  bool owns_tiles() const { return stage.is_last() && leads_slices(); }
  // Whether the rank is the first along both the tensor and the spatial axis.
  bool leads_slices() const;
  // The ranks that hold a bucket, with the axes replicate and shard.
  const Mesh& MeshOf(const Bucket& bucket) const {
    return bucket.is_stack ? stack_mesh : data_mesh;
  }
  // The micro-batches whose tokens this rank's experts take in a round.
  TileRange TilesServedIn(int round) const {
    return deal.ForStacks().TilesIn(stack_mesh.rank(), round);
  }

  const Mesh mesh;
  // The replicate and shard axes: the ranks that hold the same part of the model as this one.
  const Mesh data_mesh;
  // The data mesh with its shard axis divided into shard and expert.
  const Mesh expert_mesh;
  // The replicate and shard axes of that: the ranks that hold the same experts as this one.
  const Mesh stack_mesh;
  const Graph& whole;
  const Part part;
  const Flow flow;  // Of `part.graph`.
  const Deal deal;
  const Stage stage;
  const PerAxis<int> slices;
  // The rank's micro-batches, one for each round.
  const std::vector<int> own_tiles;
};

}  // namespace lockstep
