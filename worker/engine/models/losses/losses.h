#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// Adds the run's loss to a built-in model that ends in named outputs, and whose floats have
// `dtype`.
Model AddLoss(Model model, const v1::JobSpec& run, at::ScalarType dtype);

}  // namespace lockstep
