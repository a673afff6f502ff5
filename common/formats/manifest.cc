#include "common/formats/manifest.h"

#include <algorithm>
#include <map>
#include <set>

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
  for (const auto& [name, tensor] : TensorsByName(checkpoint)) {
    if (tensor->in_model()) sizes[name] = Describe(*tensor).elements();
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

// Checks that no frozen tensor has the name of another tensor, and that its extents fill it.
absl::Status CheckFrozenTensors(const v1::Checkpoint& checkpoint) {
  std::set<std::string_view> names;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) names.insert(tensor.name());
  for (const v1::Checkpoint::FrozenTensor& frozen : checkpoint.frozen_tensors()) {
    const std::string& name = frozen.tensor().name();
    if (!names.insert(name).second)
      return absl::DataLossError(absl::StrCat("the checkpoint lists ", name, " twice"));
    const StoredTensor stored = Describe(frozen.tensor());
    RETURN_IF_ERROR(Within(name, CheckedBytes(stored).status()));
    int64_t left = stored.elements();
    for (const v1::Checkpoint::FrozenTensor::Extent& extent : frozen.extents()) {
      const bool fits = !extent.path().empty() && extent.offset() >= 0 && extent.elements() >= 0 &&
                        extent.elements() <= left && ElementBytes(extent.dtype()) > 0;
      left = fits ? left - extent.elements() : -1;
    }
    if (left != 0)
      return absl::DataLossError(absl::StrCat("the checkpoint's extents do not fill ", name));
  }
  return absl::OkStatus();
}

// Whether the tensors are all fp32, or all fp64.
bool HaveOneDtype(std::initializer_list<const v1::Checkpoint::Tensor*> tensors) {
  const auto all_are = [&](std::string_view dtype) {
    return std::ranges::all_of(tensors, [&](const auto* one) { return one->dtype() == dtype; });
  };
  return all_are("F32") || all_are("F64");
}

// Checks that the adapter names tensors of the checkpoint, and that each product fits its weight.
absl::Status CheckAdapter(const v1::Checkpoint& checkpoint) {
  const auto tensors = TensorsByName(checkpoint);
  const auto matrix = [&](const std::string& name) {
    const auto found = tensors.find(name);
    const bool is_matrix = found != tensors.end() && found->second->shape_size() == 2;
    return is_matrix ? Describe(*found->second).shape : std::vector<int64_t>();
  };
  for (const v1::Checkpoint::Adapter::Layer& layer : checkpoint.adapter().layers()) {
    std::vector<int64_t> weight = matrix(layer.weight());
    if (layer.is_transposed()) std::ranges::reverse(weight);
    const std::vector<int64_t> a = matrix(layer.a());
    const std::vector<int64_t> b = matrix(layer.b());
    if (a.empty() || b.empty() || a[0] != b[1] || weight != std::vector<int64_t>{b[0], a[1]} ||
        !HaveOneDtype({tensors.at(layer.weight()), tensors.at(layer.a()), tensors.at(layer.b())})) {
      return absl::DataLossError(
          absl::StrCat("the checkpoint's adapter does not fit ", layer.weight()));
    }
  }
  std::set<std::string_view> saved;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) saved.insert(tensor.name());
  for (const auto& [peft_name, name] : checkpoint.adapter().peft_names()) {
    if (!saved.contains(name))
      return absl::DataLossError(absl::StrCat("the checkpoint lacks its adapter's ", name));
  }
  return absl::OkStatus();
}

absl::Status CheckVersion(const v1::Checkpoint& checkpoint) {
  const int version = checkpoint.format_version();
  if (version < kCheckpointFormatVersion || version > kAdapterCheckpointFormatVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the checkpoint has format version ", version, ", and this release reads versions ",
        kCheckpointFormatVersion, " and ", kAdapterCheckpointFormatVersion, "; upgrade Lockstep"));
  }
  const bool needs_adapter = version == kAdapterCheckpointFormatVersion;
  if (needs_adapter ? checkpoint.has_adapter()
                    : !checkpoint.has_adapter() && checkpoint.frozen_tensors().empty())
    return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("the checkpoint has format version ", version, ", but ",
                   needs_adapter ? "no adapter" : "an adapter or frozen tensors"));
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
  RETURN_IF_ERROR(CheckVersion(checkpoint));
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
  if (!pieces.empty()) return damaged(pieces.begin()->first);
  RETURN_IF_ERROR(CheckFrozenTensors(checkpoint));
  RETURN_IF_ERROR(CheckAdapter(checkpoint));
  return CheckFileTensors(checkpoint);
}

std::map<std::string_view, const v1::Checkpoint::Tensor*> TensorsByName(
    const v1::Checkpoint& checkpoint) {
  std::map<std::string_view, const v1::Checkpoint::Tensor*> tensors;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors())
    tensors[tensor.name()] = &tensor;
  for (const v1::Checkpoint::FrozenTensor& frozen : checkpoint.frozen_tensors())
    tensors[frozen.tensor().name()] = &frozen.tensor();
  return tensors;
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
