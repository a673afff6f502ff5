// The self-supervised losses, which compare the crops of each sample.
#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/builder.h"

namespace lockstep {

// Adds the run's SwAV, Barlow Twins or SimCLR loss of the model's embeddings. SwAV brings its
// prototypes and its queue, as a unit of their own.
Model FinishWithCropLoss(Builder& b, const v1::JobSpec& run);

}  // namespace lockstep
