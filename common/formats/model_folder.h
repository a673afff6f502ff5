// Which files of a Hugging Face folder travel with a job.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/file.h"

namespace lockstep {

// The names of config.json, the companions and, if wanted, the safetensors weights.
absl::StatusOr<std::vector<std::string>> ListModelFolder(const Path& folder, bool with_weights);

// The names of the safetensors weights in a folder, and of their index or manifest.
absl::StatusOr<std::vector<std::string>> ListWeights(const Path& folder);

// Whether a file goes into the export unchanged: the tokenizer's files, the generation settings
// and the chat template.
bool IsCompanion(std::string_view name);

// Other programs write files that are named as its manifest is.
bool IsShardedExport(const Path& folder);

}  // namespace lockstep
