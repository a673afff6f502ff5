// Takes a model's initial values from safetensors files. Only the files' headers are read here.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/files/sharded.h"
#include "worker/engine/models/model.h"

namespace lockstep {

using Weights = std::map<std::string, SavedTensor>;

bool HasWeights(const Inputs& inputs, const std::string& folder);

// `path` is a file, or a folder with model.safetensors, with an index or with a manifest.
absl::StatusOr<Weights> OpenWeights(const Inputs& inputs, const std::string& path);

struct Unmatched {
  // Indices of the model's saved state that the weights lack.
  std::vector<int> missing;
  // Names in the weights that the model lacks.
  std::vector<std::string> unused;
};

// Makes the model's saved state start from `weights`, except for the entries that `leave` marks. A
// name in `weights` may lack the prefix of a Transformers base model. A wrong shape is an error.
// With `all_buffers`, state that exports leave out is also taken from `weights` if it is there.
absl::StatusOr<Unmatched> UseWeights(Weights weights, const std::vector<bool>& leave,
                                     bool all_buffers, Model& model);

}  // namespace lockstep
