#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/export/checkpoint_reader.h"

namespace lockstep {

// Writes the ranks' own shards and their manifest, without the model's tensors that `chosen` lacks.
// It calls `before_shards` once the choice can no longer be refused.
absl::Status WriteSharded(CheckpointReader& reader, const StoredTensors& chosen, const Path& folder,
                          absl::FunctionRef<absl::Status()> before_shards);

}  // namespace lockstep
