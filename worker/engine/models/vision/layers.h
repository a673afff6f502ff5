#pragma once

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Builds the torch.nn.Sequential of `spec.layers`, with random initial values. It takes `input`,
// and ends in a prediction. With `watches_input`, a loss may differentiate that by the input.
absl::StatusOr<Model> BuildLayers(const v1::Model& spec, bool watches_input, at::ScalarType dtype);

}  // namespace lockstep
