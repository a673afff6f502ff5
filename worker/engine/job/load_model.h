#pragma once

#include "absl/status/statusor.h"
#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/files/inputs.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Builds or imports the model of a run with floats of `dtype`, adds its loss, runs the passes, and
// points its initial values at the run's weights.
//   InvalidArgument: the model cannot be loaded. The message names the field and the file.
absl::StatusOr<Model> LoadModel(const v1::JobSpec& run, const Inputs& inputs, at::ScalarType dtype);

}  // namespace lockstep
