#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"
#include "worker/engine/models/settings.h"

namespace lockstep {

// Builds Transformers' causal language model of the `family` llama, mistral, qwen2 or qwen3 up to
// its logits, with random initial values.
absl::StatusOr<Model> BuildLlama(const std::string& family, Settings& settings,
                                 at::ScalarType dtype);

}  // namespace lockstep
