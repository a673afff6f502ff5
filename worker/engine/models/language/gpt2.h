#pragma once

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"
#include "worker/engine/models/settings.h"

namespace lockstep {

// Builds Transformers' GPT2LMHeadModel up to its logits, with random initial values.
absl::StatusOr<Model> BuildGpt2(Settings& settings, at::ScalarType dtype);

}  // namespace lockstep
