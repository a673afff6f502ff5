// Saves a session's state as a checkpoint's shards, and restores it from them.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "lockstep/v1/checkpoint.pb.h"
#include "worker/engine/files/sharded.h"
#include "worker/engine/train/inventory.h"

namespace lockstep {

// Writes the elements that this rank owns into `folder`, as safetensors files named by their
// digests, and lists those in `manifest`. The model's tensors and the rest go to separate files, so
// that an export need not fetch the optimizer's state.
absl::Status WriteShards(const std::vector<Item>& items, const Path& folder, bool durably,
                         v1::Checkpoint& manifest);

// Adds the format's version and each tensor's name, dtype and shape to `manifest`. One rank does
// this.
absl::Status DescribeTensors(const std::vector<Item>& items, const Model& model,
                             v1::Checkpoint& manifest);

// Loads a checkpoint into a new session. It may come from any mesh, but must have the same cut.
absl::Status Restore(const v1::Checkpoint& manifest, ShardOpener open, const Model& model,
                     Session& session);

// Loads a checkpoint of any cut, in place of all that the session holds. Every micro-batch gets the
// first one's buffers.
absl::Status RestoreAcrossCuts(const v1::Checkpoint& manifest, ShardOpener open, const Model& model,
                               Session& session);

}  // namespace lockstep
