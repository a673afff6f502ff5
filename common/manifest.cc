#include "common/manifest.h"

#include <map>

#include "common/digest.h"
#include "common/status.h"
#include "common/version.h"

namespace lockstep {

absl::Status CheckManifest(const v1::Checkpoint& checkpoint) {
  if (checkpoint.format_version() != kCheckpointFormatVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the checkpoint has format version ", checkpoint.format_version(),
        ", and this release reads version ", kCheckpointFormatVersion, "; upgrade Lockstep"));
  }
  const auto damaged = [](std::string_view tensor) {
    return absl::DataLossError(
        absl::StrCat("the checkpoint's pieces do not cover ", tensor, " exactly once"));
  };
  std::map<std::string_view, std::multimap<int64_t, int64_t>> pieces;
  for (const v1::Checkpoint::Shard& shard : checkpoint.shards()) {
    RETURN_IF_ERROR(CheckDigest(shard.digest()));
    for (const v1::Checkpoint::Piece& piece : shard.pieces()) {
      pieces[piece.tensor()].emplace(piece.offset(), piece.length());
    }
  }
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    const StoredTensor stored = Describe(tensor);
    RETURN_IF_ERROR(Within(tensor.name(), CheckedBytes(stored).status()));
    int64_t covered = 0;
    for (const auto& [offset, length] : pieces[tensor.name()]) {
      if (offset != covered || length <= 0 || length > stored.elements() - covered) {
        return damaged(tensor.name());
      }
      covered += length;
    }
    if (covered != stored.elements()) return damaged(tensor.name());
    pieces.erase(tensor.name());
  }
  return pieces.empty() ? absl::OkStatus() : damaged(pieces.begin()->first);
}

StoredTensor Describe(const v1::Checkpoint::Tensor& tensor) {
  return {.dtype = tensor.dtype(), .shape = {tensor.shape().begin(), tensor.shape().end()}};
}

}  // namespace lockstep
