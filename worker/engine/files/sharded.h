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

// A whole tensor that stays on disk, in one file or in pieces.
struct SavedTensor {
  std::string file;  // As the user knows it.
  StoredTensor stored;
  ElementReader read;
};

// Opens a checkpoint's shard by its index in the manifest.
using ShardOpener = std::function<absl::StatusOr<InputFile>(int index)>;

// All tensors of a checked manifest. A shard is opened when a read first needs it. Not thread-safe.
std::map<std::string, SavedTensor> OpenCheckpoint(const v1::Checkpoint& manifest, ShardOpener open);

// The model's tensors in a sharded export. A read touches only the pieces that it needs.
absl::StatusOr<std::map<std::string, SavedTensor>> OpenSharded(const Inputs& inputs,
                                                               const std::string& folder);

}  // namespace lockstep
