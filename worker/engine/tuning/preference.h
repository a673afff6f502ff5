// Direct preference optimization, as a rewrite of a language model's graph.
#pragma once

#include "absl/status/status.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Replaces the model's cross-entropy by the loss of ops/preference.cc, and turns the model's own
// dropout off. Each unit gains the nodes of the reference, which is the model with its initial
// values: it shares the frozen parameters, and has a frozen copy of each other one. The copies
// follow the model's tensors in the state. With `has_tally`, the graph also gets a tally.
//   InvalidArgument: the model has no plain loss of the next token, or changes its own buffers.
absl::Status UsePreferenceLoss(double beta, bool has_tally, Model& model);

}  // namespace lockstep
