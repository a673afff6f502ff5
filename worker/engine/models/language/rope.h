#pragma once

#include <ATen/core/Tensor.h>

#include "worker/engine/models/settings.h"

namespace lockstep {

// Computes the head_size / 2 angular frequencies of rotary position embedding, from the settings of
// Transformers 4 (rope_theta, rope_scaling) or 5 (rope_parameters).
at::Tensor RopeFrequencies(Settings& settings, int64_t head_size, int64_t max_positions,
                           at::ScalarType dtype);

}  // namespace lockstep
