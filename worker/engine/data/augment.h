#pragma once

#include <ATen/core/Tensor.h>

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// Crops, resizes and augments an image of 3 × height × width bytes, and returns it as standardised
// floats. Every random choice is a function of `key` and of `number`, which counts the crops of one
// sample. The bits are the same on every processor, whatever the job's arithmetic is.
at::Tensor MakeCrop(const at::Tensor& image, const v1::Data& spec, const v1::Data::Crop& crop,
                    RandomKey key, int number);

}  // namespace lockstep
