#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// One view of an image of 3 × height × width bytes, as standardised floats. All that is random in
// it follows from `key` and from the view's `number` within its sample.
at::Tensor MakeCrop(const at::Tensor& image, const v1::Data& spec, const v1::Data::Crop& crop,
                    RandomKey key, int number);

}  // namespace lockstep
