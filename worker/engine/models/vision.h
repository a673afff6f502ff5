#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/model.h"

namespace lockstep {

// The RegNet of a run with its head and loss, and random initial values. With a loss that compares
// crops it takes `crops0`, `crops1` and so on, and else `input` and `target`.
Model BuildVisionModel(const v1::JobSpec& run, at::ScalarType dtype);

}  // namespace lockstep
