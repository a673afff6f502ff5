#pragma once

#include "absl/status/status.h"
#include "common/safetensors.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// Checks the format version, and that the pieces cover every element of every tensor once.
absl::Status CheckManifest(const v1::Checkpoint& checkpoint);

// The dtype and shape of a manifest's tensor.
StoredTensor Describe(const v1::Checkpoint::Tensor& tensor);

}  // namespace lockstep
