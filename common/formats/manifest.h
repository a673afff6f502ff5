#pragma once

#include <map>
#include <string_view>

#include "absl/status/status.h"
#include "common/formats/safetensors.h"
#include "common/formats/stripe.h"
#include "lockstep/v1/checkpoint.pb.h"

namespace lockstep {

// An export of whole tensors is one file, or several files with an index. These are the names that
// Transformers uses.
inline constexpr char kWholeFile[] = "model.safetensors";
inline constexpr char kIndexFile[] = "model.safetensors.index.json";

// A sharded export is a folder with the manifest as JSON, and a file for each of its shards.
inline constexpr char kManifestFile[] = "checkpoint.json";
std::string ShardFile(int index);

// Checks the format version, that the pieces cover every element of every tensor once, that the
// extents fill every frozen tensor, and that spans and an adapter fit the tensors that they name.
absl::Status CheckManifest(const v1::Checkpoint& checkpoint);

// The saved and the frozen tensors, by their names. The checkpoint must outlive the result.
std::map<std::string_view, const v1::Checkpoint::Tensor*> TensorsByName(
    const v1::Checkpoint& checkpoint);

// The slice within which `piece` counts its offset, for a tensor of `elements` elements. If the
// piece names no slice, it is the whole tensor.
Stripe StripeOf(const v1::Checkpoint::Piece& piece, int64_t elements);

// The total size of the tensors that the checkpoint's shards hold.
int64_t TensorBytes(const v1::Checkpoint& checkpoint);

// The dtype and shape of a manifest's tensor.
StoredTensor Describe(const v1::Checkpoint::Tensor& tensor);

}  // namespace lockstep
