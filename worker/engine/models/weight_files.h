// Opens the safetensors files that hold a model's weights. Only their headers are read here.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/files/sharded.h"

namespace lockstep {

using Weights = std::map<std::string, SavedTensor>;

bool HasWeights(const Inputs& inputs, const std::string& folder);

// Opens one safetensors file. `member` is empty unless `path` is a folder.
absl::StatusOr<Weights> OpenWeightsFile(const Inputs& inputs, const std::string& path,
                                        const std::string& member);

// `path` is a file, or a folder with model.safetensors, with an index or with a manifest. If the
// folder has weights in several of those forms, a warning says which are used.
//   InvalidArgument: a file is damaged, the index disagrees with its files, or the folder has a
//   PEFT adapter.
absl::StatusOr<Weights> OpenWeights(const Inputs& inputs, const std::string& path,
                                    std::vector<std::string>& warnings);

}  // namespace lockstep
