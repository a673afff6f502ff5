#pragma once

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/files/inputs.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Builds the model that a Hugging Face folder's config or inline settings describe, up to its
// logits and with random initial values. A key that the job gives and that has no effect is
// refused, and such a key of the folder's config gets a warning.
absl::StatusOr<Model> BuildFromConfig(const v1::Model& spec, const Inputs& inputs,
                                      at::ScalarType dtype);

// Checks that `model`, which comes from `spec.graph`, was made for the job's task and config, and
// for the config.json of its folder.
absl::Status CheckClassFitsJob(const v1::Model& spec, const Inputs& inputs, const Model& model);

}  // namespace lockstep
