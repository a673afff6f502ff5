// Takes a model's initial values from weights. No value is read here, except where the weights hold
// a tied tensor under several of its names.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"
#include "worker/engine/models/weight_files.h"

namespace lockstep {

// If `weights` gives a tied weight different values under two of its names, returns words that name
// both.
absl::StatusOr<std::optional<std::string>> FindBrokenTie(const Weights& weights,
                                                         const Model& model);

struct Unmatched {
  // Indices of the model's saved state that the weights lack.
  std::vector<int> missing;
  // Names in the weights that the model lacks.
  std::vector<std::string> unused;
  // For each tensor whose shape or dtype does not fit, what the file has and what the model wants.
  std::vector<std::string> misfits;
};

// Makes the model's saved state start from `weights`, except for the entries that `leave` marks.
// With `all_buffers`, state that exports leave out is also taken from `weights` if it is there.
Unmatched UseWeights(const Weights& weights, const std::vector<bool>& leave, bool all_buffers,
                     Model& model);

}  // namespace lockstep
