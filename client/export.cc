#include "client/export.h"

#include <fcntl.h>
#include <fnmatch.h>

#include <algorithm>

#include "client/model_folder.h"
#include "common/manifest.h"
#include "common/safetensors.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::StatusOr<StoredTensors> ChooseTensors(const v1::Checkpoint& checkpoint,
                                            std::span<const std::string> exclude) {
  StoredTensors tensors;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    if (tensor.in_model()) tensors[tensor.name()] = Describe(tensor);
  }
  const StoredTensors all = tensors;
  for (const std::string& glob : exclude) {
    const auto matches = [&](const auto& entry) {
      return fnmatch(glob.c_str(), entry.first.c_str(), 0) == 0;
    };
    if (std::ranges::none_of(all, matches)) {
      return BadInput("--exclude ", glob, " matches no tensor; they have names such as ",
                      all.begin()->first);
    }
    std::erase_if(tensors, matches);
  }
  return tensors;
}

// Downloads a shard into a file with no name, on the disk that must have room for the export.
absl::StatusOr<File> Fetch(Connection& connection, const std::string& digest, const Path& folder) {
  const Path path = folder / (".shard-" + RandomHex());
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDWR | O_CREAT | O_EXCL));
  Remove(path);
  int64_t size = 0;
  RETURN_IF_ERROR(connection.Download(digest, [&](std::string_view bytes) {
    return file.WriteAt(std::exchange(size, size + std::ssize(bytes)), bytes);
  }));
  return file;
}

absl::Status CopyPieces(const v1::Checkpoint::Shard& shard, const File& source,
                        const StoredTensors& layout, AtomicFile& target) {
  ASSIGN_OR_RETURN(const StoredTensors entries, ReadSafetensorsHeader(source));
  for (const v1::Checkpoint::Piece& piece : shard.pieces()) {
    const auto whole = layout.find(piece.tensor());
    if (whole == layout.end()) continue;
    const auto entry = entries.find(piece.tensor());
    if (entry == entries.end() || entry->second.dtype != whole->second.dtype ||
        entry->second.elements() != piece.length()) {
      return absl::DataLossError(absl::StrCat("it lacks its piece of ", piece.tensor()));
    }
    int64_t at = whole->second.offset + piece.offset() * ElementBytes(whole->second.dtype);
    RETURN_IF_ERROR(
        source.Stream(entry->second.offset, entry->second.bytes(), [&](std::string_view bytes) {
          return target.WriteAt(std::exchange(at, at + std::ssize(bytes)), bytes);
        }));
  }
  return absl::OkStatus();
}

absl::Status WriteWeights(Connection& connection, const v1::Checkpoint& checkpoint,
                          StoredTensors layout, const Path& folder) {
  ASSIGN_OR_RETURN(AtomicFile target, AtomicFile::Create(folder / "model.safetensors"));
  RETURN_IF_ERROR(target.WriteAt(0, LayOutSafetensors(layout)));
  for (const v1::Checkpoint::Shard& shard : checkpoint.shards()) {
    const auto is_wanted = [&](const auto& piece) { return layout.contains(piece.tensor()); };
    if (std::ranges::none_of(shard.pieces(), is_wanted)) continue;
    ASSIGN_OR_RETURN(const File source, Fetch(connection, shard.digest(), folder));
    RETURN_IF_ERROR(Within("shard " + shard.digest(), CopyPieces(shard, source, layout, target)));
  }
  return target.Commit();
}

}  // namespace

absl::Status Export(Connection& connection, const v1::Job& job, int run, const Path& folder,
                    std::span<const std::string> exclude) {
  ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint,
                   connection.Checkpoint(job.id(), job.runs(run).name()));
  RETURN_IF_ERROR(CheckManifest(checkpoint));
  ASSIGN_OR_RETURN(StoredTensors layout, ChooseTensors(checkpoint, exclude));
  RETURN_IF_ERROR(MakeFolder(folder));
  RETURN_IF_ERROR(WriteWeights(connection, checkpoint, std::move(layout), folder));
  RETURN_IF_ERROR(WriteFile(folder / "config.json", checkpoint.config_json()));

  const std::string& source = job.runs(run).spec().model().hugging_face();
  for (const v1::InputFile& input : job.inputs()) {
    if (input.path() != source || !IsCompanion(input.member())) continue;
    ASSIGN_OR_RETURN(AtomicFile copy, AtomicFile::Create(folder / input.member()));
    RETURN_IF_ERROR(connection.Download(
        input.digest(), [&](std::string_view bytes) { return copy.Append(bytes); }));
    RETURN_IF_ERROR(copy.Commit());
  }
  return absl::OkStatus();
}

}  // namespace lockstep
