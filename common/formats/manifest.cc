#include "common/formats/manifest.h"

#include <algorithm>
#include <map>

#include "common/formats/blocks.h"
#include "common/io/digest.h"
#include "common/status.h"
#include "common/version.h"

namespace lockstep {
namespace {

using Piece = v1::Checkpoint::Piece;

// Whether the pieces cover each of a tensor's elements exactly once. Their stripes must lie side by
// side across one period, and the pieces of each stripe must lie end to end.
bool CoverOnce(std::vector<const Piece*> pieces, int64_t elements) {
  if (pieces.empty()) return elements == 0;
  std::ranges::sort(pieces, {}, [](const Piece* piece) {
    return std::pair(piece->stripe().begin(), piece->offset());
  });
  const int64_t period = StripeOf(*pieces[0], elements).period;
  if (period <= 0 || elements % period != 0) return false;
  Stripe next = {period, 0, 0};
  int64_t covered = 0;
  for (const Piece* piece : pieces) {
    const Stripe stripe = StripeOf(*piece, elements);
    if (covered == 0) next.width = stripe.width;
    if (stripe != next || next.width <= 0 || next.width > period - next.begin) return false;
    const int64_t left = elements / period * next.width - covered;
    if (piece->offset() != covered || piece->length() <= 0 || piece->length() > left) return false;
    covered = piece->length() == left ? 0 : covered + piece->length();
    if (covered == 0) next.begin += next.width;
  }
  return next.begin == period;
}

// Checks that each file tensor is filled by spans that lie within tensors of the model.
absl::Status CheckFileTensors(const v1::Checkpoint& checkpoint) {
  std::map<std::string_view, int64_t> sizes;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    if (tensor.in_model()) sizes[tensor.name()] = Describe(tensor).elements();
  }
  for (const v1::Checkpoint::FileTensor& tensor : checkpoint.file_tensors()) {
    int64_t left =
        CheckedBytes({"U8", {tensor.shape().begin(), tensor.shape().end()}}).value_or(-1);
    for (const v1::Checkpoint::FileTensor::Span& span : tensor.spans()) {
      const bool fits = span.offset() >= 0 && span.length() > 0 && span.length() <= left &&
                        span.length() <= sizes[span.tensor()] - span.offset();
      left = fits ? left - span.length() : -1;
    }
    if (left != 0 || tensor.spans().empty())
      return absl::DataLossError(
          absl::StrCat("the checkpoint's spans do not fill ", tensor.name()));
  }
  return absl::OkStatus();
}

}  // namespace

std::string ShardFile(int index) {
  return absl::StrCat("shard-", absl::Dec(index, absl::kZeroPad5), ".safetensors");
}

Stripe StripeOf(const Piece& piece, int64_t elements) {
  if (!piece.has_stripe()) return {elements, 0, elements};
  return {piece.stripe().period(), piece.stripe().begin(), piece.stripe().width()};
}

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
  std::map<std::string_view, std::vector<const Piece*>> pieces;
  for (const v1::Checkpoint::Shard& shard : checkpoint.shards()) {
    RETURN_IF_ERROR(CheckDigest(shard.digest()));
    if (shard.has_blocks() && !IsWellFormed(shard.blocks()))
      return absl::DataLossError("the block checksums of a shard do not cover it");
    for (const Piece& piece : shard.pieces()) pieces[piece.tensor()].push_back(&piece);
  }
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    const StoredTensor stored = Describe(tensor);
    RETURN_IF_ERROR(Within(tensor.name(), CheckedBytes(stored).status()));
    if (!CoverOnce(pieces[tensor.name()], stored.elements())) return damaged(tensor.name());
    pieces.erase(tensor.name());
  }
  return pieces.empty() ? CheckFileTensors(checkpoint) : damaged(pieces.begin()->first);
}

int64_t TensorBytes(const v1::Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors())
    bytes += Describe(tensor).bytes();
  return bytes;
}

StoredTensor Describe(const v1::Checkpoint::Tensor& tensor) {
  return {.dtype = tensor.dtype(), .shape = {tensor.shape().begin(), tensor.shape().end()}};
}

}  // namespace lockstep
