// Between a session and a checkpoint's shards.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"
#include "lockstep/v1/checkpoint.pb.h"
#include "worker/engine/files/sharded.h"
#include "worker/engine/train/inventory.h"

namespace lockstep {

// Writes this rank's shares into `folder`, as files named by their digests, and adds them to
// `manifest`. What an export needs has a file of its own.
absl::Status WriteShards(const std::vector<Item>& items, const Path& folder, bool durably,
                         v1::Checkpoint& manifest);

// Adds the format's version and the list of whole tensors.
absl::Status DescribeTensors(const std::vector<Item>& items, const Model& model,
                             v1::Checkpoint& manifest);

// Gives a new session the state that any mesh saved under the same cut.
absl::Status Restore(const v1::Checkpoint& manifest, ShardOpener open, const Model& model,
                     Session& session);

}  // namespace lockstep
