#pragma once

#include <string>
#include <vector>

#include "worker/engine/models/model.h"
#include "worker/engine/models/weight_files.h"

namespace lockstep {

// Says which entries of some weights stand for each tensor of a model's state.
struct WeightNames {
  // The entries of each tensor. A tied weight may have several, and a tensor that is absent none.
  std::vector<std::vector<std::string>> of_state;
  // The entries that stand for no tensor, except for the buffers that follow from a config.
  std::vector<std::string> unused;
};

// Returns a name without the parts that PyTorch's wrappers, such as DDP, insert.
std::string WithoutWrappers(std::string_view name);

// Matches the names of `weights` with the model's. A name may lack the prefix of a Transformers
// base model, and may differ by the parts that torch.compile, DDP, FSDP and activation
// checkpointing insert. State that exports leave out is matched only with `all_buffers`.
WeightNames MatchNames(const Weights& weights, const Model& model, bool all_buffers);

}  // namespace lockstep
