#include "client/export/sharded_export.h"

#include <algorithm>
#include <set>

#include "common/formats/manifest.h"
#include "common/io/digest.h"
#include "common/status.h"
#include "display/format.h"

namespace lockstep {
namespace {

template <typename Items, typename Test>
void KeepIf(Items& items, Test test) {
  items.erase(std::remove_if(items.begin(), items.end(), std::not_fn(test)), items.end());
}

// Leaves in `shard` only the pieces of the tensors that are `kept`, and gives it its new digest.
absl::Status WriteShard(const File& source, const std::set<std::string>& kept, const Path& path,
                        v1::Checkpoint::Shard& shard) {
  ASSIGN_OR_RETURN(const StoredTensors entries, ReadSafetensorsHeader(source));
  StoredTensors layout = entries;
  std::erase_if(layout, [&](const auto& entry) { return !kept.contains(entry.first); });
  ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(path));
  Digester digester;
  const auto append = [&](std::string_view bytes) {
    digester.Add(bytes);
    return file.Append(bytes);
  };
  RETURN_IF_ERROR(append(LayOutSafetensors(layout)));
  for (const auto& [name, tensor] : layout)
    RETURN_IF_ERROR(source.Stream(entries.at(name).offset, tensor.bytes(), append));
  shard.set_digest(digester.Finish());
  shard.clear_blocks();
  KeepIf(*shard.mutable_pieces(), [&](const auto& piece) { return kept.contains(piece.tensor()); });
  return file.Commit();
}

}  // namespace

absl::Status WriteSharded(CheckpointReader& reader, const StoredTensors& chosen, const Path& folder,
                          absl::FunctionRef<absl::Status()> before_shards) {
  v1::Checkpoint checkpoint = reader.checkpoint();
  std::set<std::string> excluded;
  std::set<std::string> kept;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    if (tensor.in_model() && !chosen.contains(tensor.name())) excluded.insert(tensor.name());
    for (const std::string& alias : tensor.aliases()) {
      if (chosen.contains(alias) == chosen.contains(tensor.name())) continue;
      return BadInput(tensor.name(), " and ", alias,
                      " are one tensor in a sharded export; exclude both or neither");
    }
    // A tensor's optimizer state and buffer copies are named "NAME@...", and are excluded with it.
    if (!excluded.contains(tensor.name().substr(0, tensor.name().rfind('@'))))
      kept.insert(tensor.name());
  }
  KeepIf(*checkpoint.mutable_tensors(),
         [&](const auto& tensor) { return kept.contains(tensor.name()); });
  RETURN_IF_ERROR(before_shards());
  for (int index = 0; index < checkpoint.shards_size(); ++index) {
    ASSIGN_OR_RETURN(const File source, reader.Fetch(checkpoint.shards(index)));
    RETURN_IF_ERROR(
        WriteShard(source, kept, folder / ShardFile(index), *checkpoint.mutable_shards(index)));
  }
  checkpoint.clear_id();
  checkpoint.clear_file_tensors();
  return WriteFile(folder / kManifestFile, JsonText(checkpoint));
}

}  // namespace lockstep
