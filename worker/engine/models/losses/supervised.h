// The losses that compare a prediction with a target.
#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/builder.h"

namespace lockstep {

// Adds the input `target`, and the mean squared error or the cross-entropy of the model's
// prediction against it. If the model has a watched input, `spec.gradient_penalty` applies to that.
Model FinishWithSupervisedLoss(Builder& b, const v1::Loss& spec);

// Adds the cross-entropy of a language model's logits against the next token's label.
Model FinishWithNextTokenLoss(Builder& b);

// Adds the cross-entropy of the first row of the logits against class 0, which needs no target.
Model FinishWithFirstClassLoss(Builder& b);

}  // namespace lockstep
