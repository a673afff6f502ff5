#pragma once

#include "absl/status/statusor.h"
#include "lockstep/v1/checkpoint.pb.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/files/inputs.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Builds or imports the model of a run with floats of `dtype`, adds its loss, and runs the passes.
//   InvalidArgument: the model cannot be loaded. The message names the field and the file.
absl::StatusOr<Model> LoadModel(const v1::JobSpec& run, const Inputs& inputs, at::ScalarType dtype);

// Points the model's initial values at the weights that `spec` names.
//   InvalidArgument: the weights cannot be read, or do not fit the model.
absl::Status UseInitialWeights(const v1::Model& spec, const Inputs& inputs, Model& model);

// Returns the run that builds the model of `checkpoint` without the files of its initial weights.
v1::JobSpec RunToRestore(const v1::JobSpec& run, const v1::Checkpoint& checkpoint);

}  // namespace lockstep
