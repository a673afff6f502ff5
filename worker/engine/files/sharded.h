// Reads tensors from the shards of a checkpoint or of a sharded export.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>

#include "common/formats/safetensors.h"
#include "lockstep/v1/checkpoint.pb.h"
#include "worker/engine/files/array.h"
#include "worker/engine/files/element_reader.h"

namespace lockstep {

// Consecutive elements in an input file of the job.
struct Extent {
  std::string path;
  std::string member;
  StoredTensor stored;
};

// A whole tensor that stays on disk, in one file or in pieces.
struct SavedTensor {
  std::string file;  // The path as the user wrote it, for messages.
  StoredTensor stored;
  ElementReader read;
  // For a checkpoint's tensor: announces the same read to its shards, and gives no elements.
  ElementReader announce = nullptr;
  // Laid end to end, these are its elements. The list is empty for a tensor that lies in shards.
  std::vector<Extent> extents = {};
};

// Opens a checkpoint's shard by its index in the manifest.
using ShardOpener = std::function<absl::StatusOr<InputFile>(int index)>;

// Returns all tensors of a manifest that has passed CheckManifest, by name. A shard is opened when
// a read first needs it. The tensors share the open shards, so their readers are not thread-safe.
std::map<std::string, SavedTensor> OpenCheckpoint(const v1::Checkpoint& manifest, ShardOpener open);

// Returns the model's tensors in the sharded export `folder`, without optimizer state. It checks at
// once that the shards hold every piece. A later read touches only the pieces that it needs.
absl::StatusOr<std::map<std::string, SavedTensor>> OpenSharded(const Inputs& inputs,
                                                               const std::string& folder);

}  // namespace lockstep
