#pragma once

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// The torch.nn.Sequential of `spec.layers`, with random initial values. It takes `input`, and its
// loss `target`.
absl::StatusOr<Model> BuildLayers(const v1::Model& spec, const v1::Loss& loss,
                                  at::ScalarType dtype);

}  // namespace lockstep
