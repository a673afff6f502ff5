#include "worker/engine/files/sharded.h"

#include <ATen/ops/empty.h>

#include "common/formats/manifest.h"
#include "common/status.h"
#include "google/protobuf/util/json_util.h"

namespace lockstep {
namespace {

// Consecutive elements of a tensor's stripe, and the shard that stores them.
struct Piece {
  Stripe stripe;
  int64_t offset = 0;  // Within the stripe.
  int64_t length = 0;
  int shard = 0;
};

// Opens each shard when it is first needed, and keeps it open.
class Shards {
 public:
  explicit Shards(ShardOpener open) : open_(std::move(open)) {}

  absl::StatusOr<Array> Find(const std::string& name, std::string_view dtype, const Piece& piece) {
    if (!opened_.contains(piece.shard)) {
      ASSIGN_OR_RETURN(InputFile file, open_(piece.shard));
      ASSIGN_OR_RETURN(auto arrays, OpenSafetensors(file));
      opened_[piece.shard] = {file.name, std::move(arrays)};
    }
    auto& [file, arrays] = opened_[piece.shard];
    const Array& array = arrays[name];
    if (array.stored.dtype == dtype && array.stored.elements() == piece.length) return array;
    return BadInput(file, " lacks its piece of ", name, "; export the checkpoint again");
  }

 private:
  ShardOpener open_;
  std::map<int, std::pair<std::string, std::map<std::string, Array>>> opened_;
};

std::map<std::string, std::vector<Piece>> PiecesOf(const v1::Checkpoint& manifest) {
  std::map<std::string, int64_t> elements;
  for (const auto& tensor : manifest.tensors())
    elements[tensor.name()] = Describe(tensor).elements();
  std::map<std::string, std::vector<Piece>> pieces;
  for (int index = 0; index < manifest.shards_size(); ++index) {
    for (const v1::Checkpoint::Piece& piece : manifest.shards(index).pieces()) {
      pieces[piece.tensor()].push_back(
          {StripeOf(piece, elements[piece.tensor()]), piece.offset(), piece.length(), index});
    }
  }
  return pieces;
}

// Finds a tensor's elements in the shards that hold its pieces.
struct PiecedTensor {
  // Calls `visit(piece, array, begin, end)` for each piece that has some of the elements [first,
  // first + count). `begin` and `end` count within the piece's stripe.
  template <typename Visit>
  absl::Status ForEachOverlap(int64_t first, int64_t count, Visit visit) const {
    for (const Piece& piece : pieces) {
      const int64_t begin = std::max(piece.stripe.Before(first), piece.offset);
      const int64_t end = std::min(piece.stripe.Before(first + count), piece.offset + piece.length);
      if (begin >= end) continue;
      ASSIGN_OR_RETURN(const Array array, shards->Find(tensor.name(), tensor.dtype(), piece));
      RETURN_IF_ERROR(visit(piece, array, begin, end));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<at::Tensor> Read(int64_t first, int64_t count) const {
    ASSIGN_OR_RETURN(const at::ScalarType dtype, ScalarTypeOf(tensor.dtype()));
    at::Tensor values = at::empty({count}, dtype);
    const auto copy = [&](const Piece& piece, const Array& array, int64_t begin, int64_t end) {
      ASSIGN_OR_RETURN(const at::Tensor read, array.Read(begin - piece.offset, end - begin));
      for (const Stripe::Span span : piece.stripe.Spans(begin, end - begin)) {
        values.narrow(0, span.in_tensor - first, span.length)
            .copy_(read.narrow(0, span.in_slice - begin, span.length));
      }
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(ForEachOverlap(first, count, copy));
    return values;
  }

  absl::StatusOr<at::Tensor> Announce(int64_t first, int64_t count) const {
    const auto announce = [](const Piece& piece, const Array& array, int64_t begin, int64_t end) {
      array.WillRead(begin - piece.offset, end - begin);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(ForEachOverlap(first, count, announce));
    return at::Tensor();
  }

  std::shared_ptr<Shards> shards;
  v1::Checkpoint::Tensor tensor;
  std::vector<Piece> pieces;
};

absl::StatusOr<v1::Checkpoint> ReadManifest(const InputFile& file) {
  ASSIGN_OR_RETURN(const Json json, file.ReadJson());
  v1::Checkpoint manifest;
  // Unknown fields are ignored, so that a newer format is refused for its version number.
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  RETURN_IF_ERROR(Within(
      file.name, google::protobuf::util::JsonStringToMessage(json.dump(), &manifest, options)));
  RETURN_IF_ERROR(Within(file.name, CheckManifest(manifest)));
  return manifest;
}

}  // namespace

std::map<std::string, SavedTensor> OpenCheckpoint(const v1::Checkpoint& manifest,
                                                  ShardOpener open) {
  const auto shards = std::make_shared<Shards>(std::move(open));
  std::map<std::string, std::vector<Piece>> pieces = PiecesOf(manifest);
  std::map<std::string, SavedTensor> tensors;
  for (const v1::Checkpoint::Tensor& tensor : manifest.tensors()) {
    const auto pieced = std::make_shared<PiecedTensor>(shards, tensor, pieces[tensor.name()]);
    tensors[tensor.name()] = {"", Describe(tensor), std::bind_front(&PiecedTensor::Read, pieced),
                              std::bind_front(&PiecedTensor::Announce, pieced)};
  }
  return tensors;
}

absl::StatusOr<std::map<std::string, SavedTensor>> OpenSharded(const Inputs& inputs,
                                                               const std::string& folder) {
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(folder, kManifestFile));
  ASSIGN_OR_RETURN(const v1::Checkpoint manifest, ReadManifest(file));
  const auto open = [inputs, folder](int index) { return inputs.Open(folder, ShardFile(index)); };
  std::map<std::string, SavedTensor> tensors = OpenCheckpoint(manifest, open);
  // A job is checked at submission without reading any weight, so a missing piece must be found
  // here.
  Shards shards(open);
  std::map<std::string, std::vector<Piece>> pieces = PiecesOf(manifest);
  for (const v1::Checkpoint::Tensor& tensor : manifest.tensors()) {
    for (const Piece& piece : pieces[tensor.name()])
      RETURN_IF_ERROR(shards.Find(tensor.name(), tensor.dtype(), piece).status());
    tensors[tensor.name()].file = file.name;
    if (!tensor.in_model()) tensors.erase(tensor.name());
  }
  return tensors;
}

}  // namespace lockstep
