#include "worker/engine/checkpoint/checkpoint.h"

#include <fcntl.h>

#include "common/formats/blocks.h"
#include "common/formats/manifest.h"
#include "common/io/digest.h"
#include "common/status.h"
#include "common/version.h"
#include "worker/engine/files/array.h"

namespace lockstep {
namespace {

absl::StatusOr<v1::Checkpoint::Shard> WriteShard(const std::map<std::string, ElementRange>& ranges,
                                                 const Path& folder, bool durably) {
  constexpr int64_t kElementsPerWrite = 1 << 20;
  v1::Checkpoint::Shard shard;
  StoredTensors layout;
  for (const auto& [name, range] : ranges) {
    ASSIGN_OR_RETURN(layout[name].dtype, DtypeName(range.values.scalar_type()));
    layout[name].shape = {range.values.numel()};
    (*shard.add_pieces() = PieceOf(range)).set_tensor(name);
  }
  const Path draft = folder / ("shard-" + RandomHex());
  ASSIGN_OR_RETURN(const File file, File::Open(draft, O_WRONLY | O_CREAT | O_EXCL));
  const std::string header = LayOutSafetensors(layout);
  const StoredTensor& last = layout.rbegin()->second;
  // More blocks would spare a restore few bytes, and make the manifest large.
  constexpr int64_t kMostBlocks = 4096;
  BlockSummer summer(last.offset + last.bytes(), kMostBlocks);
  Digester digester;
  int64_t size = 0;
  const auto append = [&](std::string_view bytes) {
    digester.Add(bytes);
    summer.Add(bytes);
    return file.WriteAt(std::exchange(size, size + std::ssize(bytes)), bytes);
  };
  RETURN_IF_ERROR(append(header));
  for (const auto& [name, range] : ranges) {
    for (const at::Tensor& part : range.values.split(kElementsPerWrite)) {
      const at::Tensor here = part.cpu();
      RETURN_IF_ERROR(append({static_cast<const char*>(here.const_data_ptr()), here.nbytes()}));
    }
  }
  shard.set_digest(digester.Finish());
  *shard.mutable_blocks() = summer.Finish();
  if (durably) RETURN_IF_ERROR(file.Sync());
  RETURN_IF_ERROR(Rename(draft, folder / shard.digest()));
  return shard;
}

absl::Status LoadThrough(ElementReader SavedTensor::* reader, const v1::Checkpoint& manifest,
                         const std::map<std::string, SavedTensor>& saved, int tiles,
                         const Model& model, Session& session) {
  std::map<std::string, int64_t> updates;
  for (const auto& tensor : manifest.tensors()) updates[tensor.name()] = tensor.updates();

  std::vector<Session::Start> starts;
  for (int index = 0; index < std::ssize(model.graph.state); ++index) {
    const State& state = model.graph.state[index];
    const auto take = [&](const std::string& name, std::vector<InitialValue>& values) {
      const auto found = saved.find(name);
      if (found == saved.end() || found->second.stored.shape != state.shape)
        return absl::DataLossError(absl::StrCat("it has no ", name, " ", ShapeText(state.shape)));
      values.emplace_back(found->second.*reader);
      return absl::OkStatus();
    };
    Session::Start start = {{}, updates[state.name]};
    if (!NeedsCheckpoint(state)) {
      start.copies = {reader == &SavedTensor::read ? model.initial[index] : InitialValue(0.0)};
    } else {
      const int copies = state.role == State::kWritten ? tiles : 1;
      for (int tile = 0; tile < copies; ++tile)
        RETURN_IF_ERROR(take(NameOfCopy(state, tile), start.copies));
    }
    for (const std::string& slot : session.optimizer().StateNames(index)) {
      if (start.updates > 0) RETURN_IF_ERROR(take(NameOfSlot(state, slot), start.optimizer_state));
    }
    starts.push_back(std::move(start));
  }
  return session.Load(starts, {manifest.scaler().exponent(), manifest.scaler().clean_steps()});
}

// Loads the buffers of the first `tiles` micro-batches.
absl::Status LoadCheckpoint(const v1::Checkpoint& manifest, ShardOpener open, int tiles,
                            const Model& model, Session& session) {
  RETURN_IF_ERROR(CheckManifest(manifest));
  const std::map<std::string, SavedTensor> saved = OpenCheckpoint(manifest, std::move(open));
  // The first pass finds out which ranges this rank reads, so that they can be fetched together.
  RETURN_IF_ERROR(LoadThrough(&SavedTensor::announce, manifest, saved, tiles, model, session));
  return LoadThrough(&SavedTensor::read, manifest, saved, tiles, model, session);
}

absl::Status DescribeTensor(const State& state, c10::ScalarType dtype, bool is_exported,
                            const Model& model, v1::Checkpoint::Tensor& tensor) {
  tensor.set_name(state.name);
  ASSIGN_OR_RETURN(*tensor.mutable_dtype(), DtypeName(dtype));
  tensor.mutable_shape()->Assign(state.shape.begin(), state.shape.end());
  tensor.set_in_model(is_exported);
  // Transformers ties weights again by its config; load_state_dict wants every name.
  if (is_exported && model.config_json.empty())
    tensor.mutable_aliases()->Assign(state.aliases.begin(), state.aliases.end());
  return absl::OkStatus();
}

absl::Status DescribeAdapter(const Adapter& adapter, const Model& model, v1::Checkpoint& manifest) {
  const std::vector<State>& state = model.graph.state;
  manifest.set_format_version(kAdapterCheckpointFormatVersion);
  v1::Checkpoint::Adapter& described = *manifest.mutable_adapter();
  described.set_scale(adapter.scale);
  described.set_config_json(adapter.config_json);
  for (const auto& [name, index] : adapter.peft_names)
    (*described.mutable_peft_names())[name] = state[index].name;
  for (const Adapter::Layer& layer : adapter.layers) {
    v1::Checkpoint::Adapter::Layer& names = *described.add_layers();
    names.set_weight(state[layer.weight].name);
    names.set_a(state[layer.a].name);
    names.set_b(state[layer.b].name);
    names.set_is_transposed(layer.is_transposed);
  }
  for (const auto& [index, extents] : model.extents) {
    if (state[index].is_checkpointed) continue;
    v1::Checkpoint::FrozenTensor& frozen = *manifest.add_frozen_tensors();
    RETURN_IF_ERROR(DescribeTensor(state[index], adapter.dtype, /*is_exported=*/true, model,
                                   *frozen.mutable_tensor()));
    for (const Extent& extent : extents) {
      v1::Checkpoint::FrozenTensor::Extent& place = *frozen.add_extents();
      place.set_path(extent.path);
      place.set_member(extent.member);
      place.set_offset(extent.stored.offset);
      place.set_elements(extent.stored.elements());
      place.set_dtype(extent.stored.dtype);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteShards(const std::vector<Item>& items, const Path& folder, bool durably,
                         v1::Checkpoint& manifest) {
  // The worker removes the parent folder when the attempt ends, and a late write must not remake
  // it.
  RETURN_IF_ERROR(MakeSubfolder(folder));
  // A file holds at most one piece of each tensor, so a rank with several slices writes several
  // files.
  std::map<std::pair<bool, size_t>, std::map<std::string, ElementRange>> files;
  for (const Item& item : items) {
    for (size_t i = 0; i < item.share.size(); ++i)
      files[{item.is_exported, i}][item.name] = item.share[i];
  }
  for (const auto& [key, ranges] : files) {
    ASSIGN_OR_RETURN(*manifest.add_shards(), WriteShard(ranges, folder, durably));
  }
  return durably ? SyncFolder(folder) : absl::OkStatus();
}

absl::Status DescribeTensors(const std::vector<Item>& items, const Model& model,
                             v1::Checkpoint& manifest) {
  manifest.set_format_version(kCheckpointFormatVersion);
  manifest.set_config_json(model.config_json);
  for (const Item& item : items) {
    v1::Checkpoint::Tensor& tensor = *manifest.add_tensors();
    RETURN_IF_ERROR(DescribeTensor(*item.of, item.of->dtype, item.is_exported, model, tensor));
    tensor.set_name(item.name);
    tensor.set_updates(item.updates);
  }
  if (model.adapter) RETURN_IF_ERROR(DescribeAdapter(*model.adapter, model, manifest));
  if (!model.transformers_class) return absl::OkStatus();
  for (const FileTensor& stored : model.transformers_class->file_tensors) {
    v1::Checkpoint::FileTensor& tensor = *manifest.add_file_tensors();
    tensor.set_name(stored.name);
    tensor.mutable_shape()->Assign(stored.shape.begin(), stored.shape.end());
    for (const auto& [name, offset, length] : stored.spans) {
      v1::Checkpoint::FileTensor::Span& span = *tensor.add_spans();
      span.set_tensor(name);
      span.set_offset(offset);
      span.set_length(length);
    }
  }
  return absl::OkStatus();
}

absl::Status Restore(const v1::Checkpoint& manifest, ShardOpener open, const Model& model,
                     Session& session) {
  return LoadCheckpoint(manifest, std::move(open), session.options().deal.tiles, model, session);
}

absl::Status RestoreAcrossCuts(const v1::Checkpoint& manifest, ShardOpener open, const Model& model,
                               Session& session) {
  return LoadCheckpoint(manifest, std::move(open), /*tiles=*/1, model, session);
}

}  // namespace lockstep
