// The frozen weights of a model that has an adapter.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Leaves each frozen parameter that lies in an input of the job out of the checkpoints. If the file
// has it in 16 bits, it stays in 16 bits wherever that changes no result. `autocast` is the job's.
//   InvalidArgument: a parameter trains, and a PEFT folder would lack it.
absl::Status LeaveFrozenWeightsInInputs(std::optional<at::ScalarType> autocast, Model& model);

}  // namespace lockstep
