#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/file.h"
#include "lockstep/v1/checkpoint.pb.h"
#include "worker/engine/train/inventory.h"

namespace lockstep {

// Writes this rank's shares into `folder`, as files named by their digests, and returns a manifest
// that lists only those shards. What an export needs has a file of its own.
absl::StatusOr<v1::Checkpoint> WriteShards(const std::vector<Item>& items, const Path& folder);

// Adds the format's version and the list of whole tensors.
absl::Status DescribeTensors(const std::vector<Item>& items, const Model& model,
                             v1::Checkpoint& manifest);

}  // namespace lockstep
