#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/builder.h"

namespace lockstep {

struct Prediction {
  Term values;
  int64_t channels = 0;
  int spatial_dims = 0;
  // For a gradient penalty: the model's input, from lockstep::watch.
  std::optional<Term> watched = {};
};

// Adds the input `target`, and the mean squared error or the cross-entropy against it.
Model FinishSupervised(Builder& b, const v1::Loss& spec, const Prediction& prediction);

}  // namespace lockstep
