// Collects the files that an export has beside its weights.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "client/export/companions.h"

namespace lockstep {

// Returns the companions of the run's model, with the tokenizer that the run trained with, and the
// config: adapter_config.json if `is_adapter`, and otherwise config.json, which an archive lacks.
// `dtype` is that of the weights as config.json spells it, or is empty if they keep their own.
absl::StatusOr<FolderContent> FilesBesideWeights(Connection& connection, const v1::Job& job,
                                                 const v1::JobSpec& run,
                                                 const v1::Checkpoint& checkpoint, bool is_adapter,
                                                 std::string_view dtype,
                                                 std::vector<std::string>& warnings);

}  // namespace lockstep
