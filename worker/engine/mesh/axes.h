#pragma once

#include <vector>

#include "worker/engine/mesh/mesh.h"

namespace lockstep {

// The axes of a mesh that trains, outermost first. Ranks that differ only along replicate and shard
// hold the same part of the model, and form its *data mesh*.
inline constexpr char kPipelineAxis[] = "pipeline";
inline constexpr char kReplicateAxis[] = "replicate";
inline constexpr char kShardAxis[] = "shard";
inline constexpr char kTensorAxis[] = "tensor";
inline constexpr char kSpatialAxis[] = "spatial";

// A job's expert axis is the inner part of the shard axis; see Deal::expert. Its context axis is
// the spatial axis, with rows of tokens as the samples. These names appear only in derived meshes
// and in plans.
inline constexpr char kExpertAxis[] = "expert";
inline constexpr char kContextAxis[] = "context";

struct MeshSizes {
  int pipeline = 1;
  int replicate = 1;
  int shard = 1;
  int tensor = 1;
  int spatial = 1;
};

// The axes that a Session's mesh must have, as in `Mesh(process, TrainingAxes({.shard = 4}))`.
inline std::vector<Mesh::Axis> TrainingAxes(const MeshSizes& sizes) {
  return {{kPipelineAxis, sizes.pipeline},
          {kReplicateAxis, sizes.replicate},
          {kShardAxis, sizes.shard},
          {kTensorAxis, sizes.tensor},
          {kSpatialAxis, sizes.spatial}};
}

}  // namespace lockstep
