#pragma once

#include <ATen/core/Tensor.h>

#include "worker/engine/models/settings.h"

namespace lockstep {

struct Rope {
  // The head_size / 2 angular frequencies.
  at::Tensor frequencies;
  // Multiplies the cosines and the sines. It is 1 except under YaRN.
  double amplitude = 1;
};

// Reads rotary position embedding from the settings of Transformers 4 (rope_theta, rope_scaling) or
// 5 (rope_parameters).
Rope ReadRope(Settings& settings, int64_t head_size, int64_t max_positions, at::ScalarType dtype);

}  // namespace lockstep
