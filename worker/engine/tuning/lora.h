// LoRA, as a rewrite of any model's graph.
#pragma once

#include "absl/status/status.h"
#include "worker/engine/tuning/peft.h"

namespace lockstep {

// Adds an adapter to each chosen linear layer, freezes all other parameters but those that train in
// full, and sets `model.adapter`. The new tensors follow the model's own in the state, and the
// model's nodes keep their units and their random sites.
//   InvalidArgument: a glob matches nothing, or a chosen layer cannot take an adapter.
absl::Status AddAdapter(const LoraSettings& settings, Model& model);

// Makes the tensors of the folder in `settings` start from it. Call it after the model's own
// weights are in place.
//   InvalidArgument: the folder does not fit the model.
absl::Status UseAdapterWeights(const LoraSettings& settings, Model& model);

}  // namespace lockstep
