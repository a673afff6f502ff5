// Which files of a Hugging Face folder travel with a job.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"

namespace lockstep {

// Returns the names of config.json, of the companion files and, if `with_weights`, of the
// safetensors weights.
absl::StatusOr<std::vector<std::string>> ListModelFolder(const Path& folder, bool with_weights);

// The names of the safetensors weights in a folder, and of their index or manifest.
absl::StatusOr<std::vector<std::string>> ListWeights(const Path& folder);

// Whether a file is a companion, which is copied into an export unchanged: the tokenizer's files,
// the generation settings and the chat template.
bool IsCompanion(std::string_view name);

// Whether the folder holds a sharded export. It looks for a shard as well as the manifest, because
// other programs also write files named checkpoint.json.
bool IsShardedExport(const Path& folder);

}  // namespace lockstep
