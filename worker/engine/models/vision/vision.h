#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Builds the RegNet of a run with its head, and with random initial values. If the run's loss
// compares crops, the model takes `crops0`, `crops1` and so on, and ends in embeddings. Otherwise
// it takes `input`, and ends in a prediction.
Model BuildVisionModel(const v1::JobSpec& run, at::ScalarType dtype);

}  // namespace lockstep
