#pragma once

#include "absl/status/status.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Follows the gradient back from an imported model's loss, and adds a warning that names the
// parameters that require a gradient and get none.
//   InvalidArgument: the gradient reaches no parameter.
absl::Status CheckTrainedParameters(Model& model);

}  // namespace lockstep
