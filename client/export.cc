#include "client/export.h"

#include <fcntl.h>
#include <fnmatch.h>

#include <algorithm>
#include <limits>
#include <list>
#include <set>

#include "absl/strings/str_format.h"
#include "common/formats/manifest.h"
#include "common/formats/model_folder.h"
#include "common/formats/safetensors.h"
#include "common/io/digest.h"
#include "common/io/json.h"
#include "common/status.h"
#include "display/format.h"

namespace lockstep {
namespace {

constexpr int64_t kTransformersFileBytes = 5'000'000'000;

absl::StatusOr<StoredTensors> ChooseTensors(const v1::Checkpoint& checkpoint,
                                            std::span<const std::string> exclude) {
  StoredTensors tensors;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    if (!tensor.in_model()) continue;
    tensors[tensor.name()] = Describe(tensor);
    for (const std::string& alias : tensor.aliases()) tensors[alias] = Describe(tensor);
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
absl::StatusOr<File> Fetch(Connection& connection, const v1::Checkpoint& checkpoint,
                           const std::string& digest, const Path& folder) {
  const Path path = folder / (".shard-" + RandomHex());
  ASSIGN_OR_RETURN(File file, File::Open(path, O_RDWR | O_CREAT | O_EXCL));
  Remove(path);
  int64_t size = 0;
  const auto append = [&](std::string_view bytes) {
    return file.WriteAt(std::exchange(size, size + std::ssize(bytes)), bytes);
  };
  RETURN_IF_ERROR(connection.Download(digest, append, checkpoint.id()));
  return file;
}

// Where the bytes of an exported tensor go.
struct Destination {
  AtomicFile* file;
  StoredTensor tensor;
};

// The destinations of each tensor, by its name in the manifest. A tied weight has several.
using Destinations = std::multimap<std::string, Destination>;

absl::Status CopyPieces(const v1::Checkpoint::Shard& shard, const File& source,
                        const Destinations& destinations) {
  ASSIGN_OR_RETURN(const StoredTensors entries, ReadSafetensorsHeader(source));
  for (const v1::Checkpoint::Piece& piece : shard.pieces()) {
    const auto entry = entries.find(piece.tensor());
    for (auto [next, end] = destinations.equal_range(piece.tensor()); next != end; ++next) {
      const Destination& whole = next->second;
      if (entry == entries.end() || entry->second.dtype != whole.tensor.dtype ||
          entry->second.elements() != piece.length()) {
        return absl::DataLossError(absl::StrCat("it lacks its piece of ", piece.tensor()));
      }
      const int64_t size = ElementBytes(whole.tensor.dtype);
      for (const Stripe::Span span :
           StripeOf(piece, whole.tensor.elements()).Spans(piece.offset(), piece.length())) {
        int64_t at = whole.tensor.offset + span.in_tensor * size;
        const int64_t from = entry->second.offset + (span.in_slice - piece.offset()) * size;
        RETURN_IF_ERROR(source.Stream(from, span.length * size, [&](std::string_view bytes) {
          return whole.file->WriteAt(std::exchange(at, at + std::ssize(bytes)), bytes);
        }));
      }
    }
  }
  return absl::OkStatus();
}

// The tensors of each file, by the file's name.
using Layout = std::map<std::string, StoredTensors>;

Layout SplitIntoFiles(const StoredTensors& tensors, int64_t max_file_bytes) {
  std::vector<StoredTensors> parts(1);
  int64_t filled = 0;
  for (const auto& [name, tensor] : tensors) {
    if (filled > 0 && tensor.bytes() > max_file_bytes - filled) {
      parts.emplace_back();
      filled = 0;
    }
    parts.back()[name] = tensor;
    filled += tensor.bytes();
  }
  if (parts.size() == 1) return {{kWholeFile, parts[0]}};
  Layout layout;
  for (size_t i = 0; i < parts.size(); ++i) {
    layout[absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, parts.size())] = parts[i];
  }
  return layout;
}

// Makes the folder for weights that a loader finds through the file `entry`. It refuses a folder
// with weights in another form, which a loader might prefer and which only the user should remove.
absl::Status PrepareFolder(const Path& folder, std::string_view entry) {
  for (const std::string_view other : {kWholeFile, kIndexFile, kManifestFile}) {
    std::error_code unreadable;
    if (other == entry || !exists(folder / other, unreadable)) continue;
    if (other == kManifestFile && !IsShardedExport(folder)) continue;
    return BadInput(folder.string(), " holds weights in another form (", other,
                    "); remove them, or export to another folder");
  }
  return MakeFolder(folder);
}

absl::Status WriteIndex(const Layout& layout, const Path& folder) {
  if (layout.size() == 1) return absl::OkStatus();
  Json index;
  int64_t total = 0;
  for (const auto& [file, tensors] : layout) {
    for (const auto& [name, tensor] : tensors) {
      index["weight_map"][name] = file;
      total += tensor.bytes();
    }
  }
  index["metadata"]["total_size"] = total;
  return WriteFile(folder / kIndexFile, index.dump(2) + "\n");
}

absl::Status WriteWeights(Connection& connection, const v1::Checkpoint& checkpoint, Layout layout,
                          const Path& folder) {
  RETURN_IF_ERROR(PrepareFolder(folder, layout.size() == 1 ? kWholeFile : kIndexFile));
  std::map<std::string, std::string> originals;
  for (const v1::Checkpoint::Tensor& tensor : checkpoint.tensors()) {
    originals[tensor.name()] = tensor.name();
    for (const std::string& alias : tensor.aliases()) originals[alias] = tensor.name();
  }
  std::list<AtomicFile> files;
  Destinations destinations;
  for (auto& [file_name, tensors] : layout) {
    ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder / file_name));
    RETURN_IF_ERROR(file.WriteAt(0, LayOutSafetensors(tensors)));
    files.push_back(std::move(file));
    for (const auto& [name, tensor] : tensors) {
      destinations.emplace(originals[name], Destination{&files.back(), tensor});
    }
  }
  for (const v1::Checkpoint::Shard& shard : checkpoint.shards()) {
    const auto is_wanted = [&](const auto& piece) { return destinations.contains(piece.tensor()); };
    if (std::ranges::none_of(shard.pieces(), is_wanted)) continue;
    ASSIGN_OR_RETURN(const File source, Fetch(connection, checkpoint, shard.digest(), folder));
    RETURN_IF_ERROR(Within("shard " + shard.digest(), CopyPieces(shard, source, destinations)));
  }
  for (AtomicFile& file : files) RETURN_IF_ERROR(file.Commit());
  return WriteIndex(layout, folder);
}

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
  KeepIf(*shard.mutable_pieces(), [&](const auto& piece) { return kept.contains(piece.tensor()); });
  return file.Commit();
}

absl::Status WriteSharded(Connection& connection, v1::Checkpoint checkpoint,
                          const StoredTensors& chosen, const Path& folder) {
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
  RETURN_IF_ERROR(PrepareFolder(folder, kManifestFile));
  // The manifest is written last, so that an interrupted export has none.
  Remove(folder / kManifestFile);
  for (int index = 0; index < checkpoint.shards_size(); ++index) {
    ASSIGN_OR_RETURN(const File source,
                     Fetch(connection, checkpoint, checkpoint.shards(index).digest(), folder));
    RETURN_IF_ERROR(
        WriteShard(source, kept, folder / ShardFile(index), *checkpoint.mutable_shards(index)));
  }
  checkpoint.clear_id();
  return WriteFile(folder / kManifestFile, JsonText(checkpoint));
}

}  // namespace

absl::Status Export(Connection& connection, const v1::Job& job, int run, const Path& folder,
                    const ExportOptions& options) {
  ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint,
                   connection.Checkpoint(job.id(), job.runs(run).name(), options.step));
  RETURN_IF_ERROR(CheckManifest(checkpoint));
  ASSIGN_OR_RETURN(const StoredTensors tensors, ChooseTensors(checkpoint, options.exclude));
  if (options.format != ExportFormat::kConsolidated && options.max_file_bytes > 0)
    return BadInput("--max-shard-size applies only to the consolidated format");

  const bool is_archive = checkpoint.config_json().empty();
  const int64_t usual = options.format == ExportFormat::kSliced ? 1
                        : is_archive ? std::numeric_limits<int64_t>::max()
                                     : kTransformersFileBytes;
  Layout layout =
      SplitIntoFiles(tensors, options.max_file_bytes > 0 ? options.max_file_bytes : usual);
  RETURN_IF_ERROR(options.format == ExportFormat::kSharded
                      ? WriteSharded(connection, checkpoint, tensors, folder)
                      : WriteWeights(connection, checkpoint, std::move(layout), folder));
  if (is_archive) return absl::OkStatus();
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
