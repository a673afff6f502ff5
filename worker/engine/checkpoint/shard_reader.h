#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/formats/blocks.h"
#include "worker/engine/files/inputs.h"

namespace lockstep {

// Brings the blocks with these indexes to this host, and returns the path of a file that has them
// at their offsets in the shard.
using BlockFetcher = std::function<absl::StatusOr<std::string>(const std::vector<int64_t>& blocks)>;

// Opens a shard of which only the blocks that are read get fetched, and checks each as it is read.
// A shard with no block checksums is taken as `fetch` gives it.
absl::StatusOr<InputFile> OpenShard(const v1::Checkpoint::Shard& shard, BlockFetcher fetch,
                                    DamageHandler on_damage);

}  // namespace lockstep
