#include "worker/engine/train/checkpoint.h"

#include <fcntl.h>

#include <cstdio>

#include "common/digest.h"
#include "common/status.h"
#include "common/version.h"
#include "worker/engine/files/array.h"

namespace lockstep {
namespace {

bool IsExported(const Item& item) {
  return item.of->is_saved && item.kind != Item::kOptimizerState &&
         item.kind != Item::kOtherTilesBuffer;
}

absl::StatusOr<v1::Checkpoint::Shard> WriteShard(const std::map<std::string, Run>& runs,
                                                 const Path& folder) {
  constexpr int64_t kElementsPerWrite = 1 << 20;
  v1::Checkpoint::Shard shard;
  StoredTensors layout;
  for (const auto& [name, run] : runs) {
    ASSIGN_OR_RETURN(layout[name].dtype, DtypeName(run.values.scalar_type()));
    layout[name].shape = {run.values.numel()};
    v1::Checkpoint::Piece& piece = *shard.add_pieces();
    piece.set_tensor(name);
    piece.set_offset(run.first);
    piece.set_length(run.values.numel());
    if (!run.stripe) continue;
    piece.mutable_stripe()->set_period(run.stripe->period);
    piece.mutable_stripe()->set_begin(run.stripe->begin);
    piece.mutable_stripe()->set_width(run.stripe->width);
  }
  const Path draft = folder / ("shard-" + RandomHex());
  ASSIGN_OR_RETURN(const File file, File::Open(draft, O_WRONLY | O_CREAT | O_EXCL));
  Digester digester;
  int64_t size = 0;
  const auto append = [&](std::string_view bytes) {
    digester.Add(bytes);
    return file.WriteAt(std::exchange(size, size + std::ssize(bytes)), bytes);
  };
  RETURN_IF_ERROR(append(LayOutSafetensors(layout)));
  for (const auto& [name, run] : runs) {
    for (const at::Tensor& part : run.values.split(kElementsPerWrite)) {
      const at::Tensor here = part.cpu();
      RETURN_IF_ERROR(append({static_cast<const char*>(here.const_data_ptr()), here.nbytes()}));
    }
  }
  shard.set_digest(digester.Finish());
  if (std::rename(draft.c_str(), (folder / shard.digest()).c_str()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot rename " + draft.string());
  }
  return shard;
}

}  // namespace

absl::StatusOr<v1::Checkpoint> WriteShards(const std::vector<Item>& items, const Path& folder) {
  // A file holds one piece of a tensor, so a rank's second slices go into a second file.
  std::map<std::pair<bool, size_t>, std::map<std::string, Run>> files;
  for (const Item& item : items) {
    for (size_t i = 0; i < item.share.size(); ++i)
      files[{IsExported(item), i}][item.name] = item.share[i];
  }
  v1::Checkpoint manifest;
  for (const auto& [key, runs] : files) {
    ASSIGN_OR_RETURN(*manifest.add_shards(), WriteShard(runs, folder));
  }
  return manifest;
}

absl::Status DescribeTensors(const std::vector<Item>& items, const Model& model,
                             v1::Checkpoint& manifest) {
  manifest.set_format_version(kCheckpointFormatVersion);
  manifest.set_config_json(model.config_json);
  for (const Item& item : items) {
    v1::Checkpoint::Tensor& tensor = *manifest.add_tensors();
    tensor.set_name(item.name);
    ASSIGN_OR_RETURN(*tensor.mutable_dtype(), DtypeName(item.of->dtype));
    tensor.mutable_shape()->Assign(item.of->shape.begin(), item.of->shape.end());
    tensor.set_in_model(IsExported(item));
    tensor.set_updates(item.updates);
    // Transformers ties weights again by its config; load_state_dict wants every name.
    if (IsExported(item) && model.config_json.empty()) {
      tensor.mutable_aliases()->Assign(item.of->aliases.begin(), item.of->aliases.end());
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
