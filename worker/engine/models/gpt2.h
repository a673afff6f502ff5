#pragma once

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"
#include "worker/engine/models/settings.h"

namespace lockstep {

// Transformers' GPT2LMHeadModel, with random initial values.
absl::StatusOr<Model> BuildGpt2(Settings& settings, at::ScalarType dtype);

}  // namespace lockstep
