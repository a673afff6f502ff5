#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/models/modules.h"

namespace lockstep {

struct Features {
  Terms batches;  // Each has the shape [rows, width].
  int64_t width = 0;
};

// Adds a RegNet's stem, blocks and pooling for batches of RGB images, each block as a unit. The
// stem's unit must have begun.
Features AddRegNet(Builder& b, const v1::RegNet& spec, Terms images);

// Builds the tiny preset with its own head, up to its logits.
Model BuildTinyRegNet(const v1::RegNet& spec, at::ScalarType dtype);

}  // namespace lockstep
