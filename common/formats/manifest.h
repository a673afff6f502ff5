#pragma once

#include "absl/status/status.h"
#include "common/formats/safetensors.h"
#include "common/formats/stripe.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// Whole tensors lie in one file, or in several with an index, under the names of Transformers.
inline constexpr char kWholeFile[] = "model.safetensors";
inline constexpr char kIndexFile[] = "model.safetensors.index.json";

// A sharded export is a folder with the manifest as JSON, and a file for each of its shards.
inline constexpr char kManifestFile[] = "checkpoint.json";
std::string ShardFile(int index);

// Checks the format version, and that the pieces cover every element of every tensor once.
absl::Status CheckManifest(const v1::Checkpoint& checkpoint);

// The slice in which a piece of a tensor of `elements` lies; it may be the whole.
Stripe StripeOf(const v1::Checkpoint::Piece& piece, int64_t elements);

// Of all its tensors.
int64_t TensorBytes(const v1::Checkpoint& checkpoint);

// The dtype and shape of a manifest's tensor.
StoredTensor Describe(const v1::Checkpoint::Tensor& tensor);

}  // namespace lockstep
