// Sends the shards that an attempt writes on this host to the cluster's storage. An interrupted
// transfer goes on where it stopped.

#pragma once

#include <string>

#include "worker/storage_link.h"

namespace lockstep {

// Returns once the shard is stored durably. Returns DataLoss if `file` turns out to be damaged.
absl::Status SendShard(StorageLink& link, const AttemptName& attempt, int step,
                       const std::string& digest, const Readable& file);

// Sends the shards of `part` from `folder`, and then removes the folder.
absl::Status SendShards(StorageLink& link, const AttemptName& attempt, const v1::Checkpoint& part,
                        const Path& folder);

}  // namespace lockstep
