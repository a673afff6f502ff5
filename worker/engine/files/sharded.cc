#include "worker/engine/files/sharded.h"

#include <ATen/ops/empty.h>

#include "common/manifest.h"
#include "common/status.h"
#include "google/protobuf/util/json_util.h"

namespace lockstep {
namespace {

struct Piece {
  Stripe stripe;
  int64_t offset = 0;  // Within the stripe.
  Array array;
};

absl::StatusOr<at::Tensor> ReadPieces(const std::vector<Piece>& pieces, at::ScalarType dtype,
                                      int64_t first, int64_t count) {
  at::Tensor values = at::empty({count}, dtype);
  for (const auto& [stripe, offset, array] : pieces) {
    const int64_t begin = std::max(stripe.Before(first), offset);
    const int64_t end = std::min(stripe.Before(first + count), offset + array.stored.elements());
    if (begin >= end) continue;
    ASSIGN_OR_RETURN(const at::Tensor read, array.Read(begin - offset, end - begin));
    for (const Stripe::Span span : stripe.Spans(begin, end - begin)) {
      values.narrow(0, span.in_tensor - first, span.length)
          .copy_(read.narrow(0, span.in_slice - begin, span.length));
    }
  }
  return values;
}

absl::StatusOr<v1::Checkpoint> ReadManifest(const InputFile& file) {
  ASSIGN_OR_RETURN(const Json json, file.ReadJson());
  v1::Checkpoint manifest;
  // A later format is then refused by its version.
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  RETURN_IF_ERROR(Within(
      file.name, google::protobuf::util::JsonStringToMessage(json.dump(), &manifest, options)));
  RETURN_IF_ERROR(Within(file.name, CheckManifest(manifest)));
  return manifest;
}

}  // namespace

absl::StatusOr<std::map<std::string, SavedTensor>> OpenSharded(const Inputs& inputs,
                                                               const std::string& folder) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(folder, kManifestFile));
  ASSIGN_OR_RETURN(const v1::Checkpoint manifest, ReadManifest(file));
  std::map<std::string, SavedTensor> tensors;
  for (const v1::Checkpoint::Tensor& tensor : manifest.tensors()) {
    if (tensor.in_model()) tensors[tensor.name()] = {file.name, Describe(tensor), {}};
  }

  std::map<std::string, std::vector<Piece>> pieces;
  for (int index = 0; index < manifest.shards_size(); ++index) {
    ASSIGN_OR_RETURN(const InputFile shard, inputs.Open(folder, ShardFile(index)));
    ASSIGN_OR_RETURN(auto arrays, OpenSafetensors(shard));
    for (const v1::Checkpoint::Piece& piece : manifest.shards(index).pieces()) {
      if (!tensors.contains(piece.tensor())) continue;
      const StoredTensor& whole = tensors[piece.tensor()].stored;
      const Array& array = arrays[piece.tensor()];
      if (array.stored.dtype != whole.dtype || array.stored.elements() != piece.length())
        return BadInput(shard.name, " lacks its piece of ", piece.tensor(),
                        "; export the checkpoint again");
      pieces[piece.tensor()].push_back({StripeOf(piece, whole.elements()), piece.offset(), array});
    }
  }
  for (auto& [name, tensor] : tensors) {
    ASSIGN_OR_RETURN(const at::ScalarType dtype, ScalarTypeOf(tensor.stored.dtype));
    tensor.read = std::bind_front(ReadPieces, pieces[name], dtype);
  }
  return tensors;
}

}  // namespace lockstep
