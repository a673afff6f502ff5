#pragma once

namespace lockstep {

// The axes of a trainer's mesh, outermost first. Ranks that differ only along replicate and shard
// hold the same part of the model, and form its data mesh.
inline constexpr char kPipelineAxis[] = "pipeline";
inline constexpr char kReplicateAxis[] = "replicate";
inline constexpr char kShardAxis[] = "shard";
inline constexpr char kTensorAxis[] = "tensor";
inline constexpr char kSpatialAxis[] = "spatial";

}  // namespace lockstep
