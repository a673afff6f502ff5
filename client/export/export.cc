#include "client/export/export.h"

#include <fcntl.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <limits>
#include <list>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "client/export/companions.h"
#include "client/export/export_folder.h"
#include "client/export/floats.h"
#include "client/export/sources.h"
#include "client/hold.h"
#include "client/signal_catcher.h"
#include "common/formats/manifest.h"
#include "common/formats/model_folder.h"
#include "common/formats/safetensors.h"
#include "common/io/digest.h"
#include "common/io/json.h"
#include "common/spec/names.h"
#include "common/status.h"
#include "common/text.h"
#include "display/format.h"

namespace lockstep {
namespace {

constexpr int64_t kTransformersFileBytes = 5'000'000'000;

// A dtype of floats, as --dtype, safetensors and config.json spell it.
struct FloatNames {
  std::string_view flag;
  std::string_view stored;
  std::string_view config;
};

constexpr auto kFloatNames = std::to_array<FloatNames>({{"bf16", "BF16", "bfloat16"},
                                                        {"fp16", "F16", "float16"},
                                                        {"fp32", "F32", "float32"},
                                                        {"fp64", "F64", "float64"}});

absl::StatusOr<StoredTensors> ChooseTensors(const StoredTensors& all,
                                            std::span<const std::string> exclude) {
  StoredTensors tensors = all;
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
  v1::LocateFileRequest source;
  source.set_digest(digest);
  source.set_checkpoint_id(checkpoint.id());
  RETURN_IF_ERROR(connection.Download(source, append));
  return file;
}

// Where a span of a checkpoint's tensor goes.
struct Destination {
  SourceSpan source;
  AtomicFile* file;
  // The span's first byte in the file, and its dtype there.
  int64_t offset;
  std::string dtype;
};

// The destinations of each tensor, by its name in the manifest.
using Destinations = std::multimap<std::string, Destination>;

// For each tensor that does not fit in its exported dtype, words that give one such value.
using Overflows = std::map<std::string, std::string>;

absl::Status CopyPieces(const v1::Checkpoint::Shard& shard, const File& source,
                        const Destinations& destinations, Overflows& overflows) {
  ASSIGN_OR_RETURN(const StoredTensors entries, ReadSafetensorsHeader(source));
  for (const v1::Checkpoint::Piece& piece : shard.pieces()) {
    const auto entry = entries.find(piece.tensor());
    for (auto [next, end] = destinations.equal_range(piece.tensor()); next != end; ++next) {
      const Destination& target = next->second;
      const StoredTensor saved = Describe(*target.source.tensor);
      if (entry == entries.end() || entry->second.dtype != saved.dtype ||
          entry->second.elements() != piece.length()) {
        return absl::DataLossError(absl::StrCat("it lacks its piece of ", piece.tensor()));
      }
      int64_t at = 0;
      const auto write = [&](std::string_view bytes) {
        RETURN_IF_ERROR(SignalCatcher::Check());
        return target.file->WriteAt(std::exchange(at, at + std::ssize(bytes)), bytes);
      };
      // A stream passes whole MiBs and then the rest, so it never divides an element.
      const auto convert = [&](std::string_view bytes) {
        if (saved.dtype == target.dtype) return write(bytes);
        const auto converted = ConvertFloats(bytes, saved.dtype, target.dtype);
        if (converted.ok()) return write(*converted);
        overflows.try_emplace(piece.tensor(), converted.status().message());
        return absl::OkStatus();
      };
      const int64_t size = ElementBytes(saved.dtype);
      const Stripe stripe = StripeOf(piece, saved.elements());
      const int64_t first = std::max(piece.offset(), stripe.Before(target.source.offset));
      const int64_t last = std::min(piece.offset() + piece.length(),
                                    stripe.Before(target.source.offset + target.source.length));
      for (const Stripe::Span span : stripe.Spans(first, last - first)) {
        at = target.offset + (span.in_tensor - target.source.offset) * ElementBytes(target.dtype);
        const int64_t from = entry->second.offset + (span.in_slice - piece.offset()) * size;
        RETURN_IF_ERROR(source.Stream(from, span.length * size, convert));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckNoOverflow(const Overflows& overflows) {
  if (overflows.empty()) return absl::OkStatus();
  std::vector<std::string> lines;
  for (const auto& [name, words] : overflows) lines.push_back(absl::StrCat(name, " ", words));
  return BadInput("--dtype would make finite values infinite; choose a dtype with a wider range, ",
                  "or --exclude those tensors:\n  ", BoundedList(lines, "\n  "));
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

// Changes the folder's other files, once the weights can no longer be refused. It takes the name of
// the file through which a loader finds the weights.
using BeforeWeights = absl::FunctionRef<absl::Status(std::string_view entry)>;

absl::Status WriteWeights(Connection& connection, const v1::Checkpoint& checkpoint,
                          const ExportSources& sources, Layout layout, const Path& folder,
                          BeforeWeights before_weights) {
  const std::string_view entry = layout.size() == 1 ? kWholeFile : kIndexFile;
  RETURN_IF_ERROR(PrepareFolder(folder, {entry}));
  std::list<AtomicFile> files;
  Destinations destinations;
  for (auto& [file_name, tensors] : layout) {
    ASSIGN_OR_RETURN(AtomicFile file, AtomicFile::Create(folder / file_name));
    RETURN_IF_ERROR(file.WriteAt(0, LayOutSafetensors(tensors)));
    files.push_back(std::move(file));
    for (const auto& [name, tensor] : tensors) {
      int64_t offset = tensor.offset;
      for (const SourceSpan& span : sources.spans.at(name)) {
        destinations.emplace(span.tensor->name(),
                             Destination{span, &files.back(), offset, tensor.dtype});
        offset += span.length * ElementBytes(tensor.dtype);
      }
    }
  }
  Overflows overflows;
  for (const v1::Checkpoint::Shard& shard : checkpoint.shards()) {
    const auto is_wanted = [&](const auto& piece) { return destinations.contains(piece.tensor()); };
    if (std::ranges::none_of(shard.pieces(), is_wanted)) continue;
    ASSIGN_OR_RETURN(const File source, Fetch(connection, checkpoint, shard.digest(), folder));
    RETURN_IF_ERROR(
        Within("shard " + shard.digest(), CopyPieces(shard, source, destinations, overflows)));
  }
  RETURN_IF_ERROR(CheckNoOverflow(overflows));
  RETURN_IF_ERROR(before_weights(entry));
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
  shard.clear_blocks();
  KeepIf(*shard.mutable_pieces(), [&](const auto& piece) { return kept.contains(piece.tensor()); });
  return file.Commit();
}

absl::Status WriteSharded(Connection& connection, v1::Checkpoint checkpoint,
                          const StoredTensors& chosen, const Path& folder,
                          BeforeWeights before_weights) {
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
  RETURN_IF_ERROR(PrepareFolder(folder, {kManifestFile}));
  RETURN_IF_ERROR(before_weights(kManifestFile));
  for (int index = 0; index < checkpoint.shards_size(); ++index) {
    ASSIGN_OR_RETURN(const File source,
                     Fetch(connection, checkpoint, checkpoint.shards(index).digest(), folder));
    RETURN_IF_ERROR(
        WriteShard(source, kept, folder / ShardFile(index), *checkpoint.mutable_shards(index)));
  }
  checkpoint.clear_id();
  checkpoint.clear_file_tensors();
  return WriteFile(folder / kManifestFile, JsonText(checkpoint));
}

// Downloads the config and the companions of the model's folder. A file in a subfolder is an input
// of its own, whose path continues the folder's.
absl::StatusOr<FolderContent> FetchCompanions(Connection& connection, const v1::Job& job,
                                              const std::string& source) {
  FolderContent files;
  for (const v1::InputFile& input : job.inputs()) {
    std::string_view name = input.member();
    if (input.path() != source) {
      name = input.path();
      if (!absl::ConsumePrefix(&name, (Path(source) / "").string()) ||
          !name.starts_with(kTemplateFolder))
        continue;
    }
    if (name != kConfigFile && !IsCompanion(name)) continue;
    std::string& content = files[std::string(name)];
    content.clear();
    v1::LocateFileRequest stored;
    stored.set_digest(input.digest());
    stored.set_team(job.team());
    RETURN_IF_ERROR(connection.Download(stored, [&](std::string_view bytes) {
      content += bytes;
      return absl::OkStatus();
    }));
  }
  return files;
}

// Returns the files that Transformers needs beside the weights. `floats` is null without --dtype.
absl::StatusOr<FolderContent> FilesBesideWeights(Connection& connection, const v1::Job& job,
                                                 const v1::JobSpec& run,
                                                 const v1::Checkpoint& checkpoint,
                                                 const FloatNames* floats,
                                                 std::vector<std::string>& warnings) {
  FolderContent files;
  if (checkpoint.config_json().empty()) return files;
  const v1::Model& model = run.model();
  ASSIGN_OR_RETURN(Json config, ParseJsonObject(checkpoint.config_json()));
  if (AsRootPath(model.hugging_face())) {
    warnings.push_back(absl::StrCat("the export has no tokenizer or generation config, as the ",
                                    "model is in a data root; copy them from ",
                                    model.hugging_face()));
  } else if (model.has_hugging_face()) {
    ASSIGN_OR_RETURN(files, FetchCompanions(connection, job, model.hugging_face()));
    if (run.data().tokenizer() == v1::Data::BYTES && files.contains("tokenizer.json")) {
      warnings.push_back(absl::StrCat("the export has the tokenizer of ", model.hugging_face(),
                                      ", but the model was trained on bytes; give it the bytes of ",
                                      "a text as its ids"));
    }
    std::set<std::string> overridden;
    for (const auto& [key, value] : model.config().fields()) overridden.insert(key);
    // The job's inputs cannot be mended now, so a damaged one must not hold back the weights.
    const absl::Status repeated = RepeatOverrides(config, overridden, files, warnings);
    if (!repeated.ok()) {
      warnings.push_back(absl::StrCat("model.config has not reached every file of the export: ",
                                      repeated.message()));
    }
  }
  // Transformers 5 reads the first name, and 4 the second.
  if (floats != nullptr) config["dtype"] = config["torch_dtype"] = floats->config;
  files[kConfigFile] = config.dump(2) + "\n";
  return files;
}

}  // namespace

std::vector<std::string> ExportDtypes() {
  std::vector<std::string> flags;
  for (const FloatNames& names : kFloatNames) flags.emplace_back(names.flag);
  return flags;
}

absl::StatusOr<Exported> Export(Connection& connection, const v1::Job& job, int run,
                                const Path& folder, const ExportOptions& options) {
  const auto named = std::ranges::find(kFloatNames, options.dtype, &FloatNames::flag);
  const FloatNames* floats = named == kFloatNames.end() ? nullptr : &*named;
  if (options.format != ExportFormat::kConsolidated && options.max_file_bytes > 0)
    return BadInput("--max-shard-size applies only to the consolidated format");
  if (options.format == ExportFormat::kSharded && floats != nullptr)
    return BadInput("--dtype does not apply to the sharded format, which keeps the exact state");
  const SignalCatcher catcher;
  AtomicFile::RemoveLeftovers(folder);
  const Hold hold(connection);
  ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint,
                   connection.Checkpoint(job.id(), job.runs(run).name(), options.step, hold.id()));
  RETURN_IF_ERROR(CheckManifest(checkpoint));
  const ExportSources sources = SourcesIn(checkpoint, options.format != ExportFormat::kSharded);
  ASSIGN_OR_RETURN(StoredTensors tensors, ChooseTensors(sources.tensors, options.exclude));
  for (auto& [name, tensor] : tensors) {
    if (floats != nullptr && IsFloat(tensor.dtype)) tensor.dtype = floats->stored;
  }

  std::vector<std::string> warnings;
  ASSIGN_OR_RETURN(
      const FolderContent files,
      FilesBesideWeights(connection, job, job.runs(run).spec(), checkpoint, floats, warnings));
  const auto replace_files = [&](std::string_view entry) {
    return ReplaceFiles(folder, entry, files, warnings);
  };
  const bool is_archive = checkpoint.config_json().empty();
  const int64_t usual = options.format == ExportFormat::kSliced ? 1
                        : is_archive ? std::numeric_limits<int64_t>::max()
                                     : kTransformersFileBytes;
  Layout layout =
      SplitIntoFiles(tensors, options.max_file_bytes > 0 ? options.max_file_bytes : usual);
  const absl::Status written =
      options.format == ExportFormat::kSharded
          ? WriteSharded(connection, checkpoint, tensors, folder, replace_files)
          : WriteWeights(connection, checkpoint, sources, std::move(layout), folder, replace_files);
  if (absl::IsDataLoss(written)) {
    return absl::DataLossError(absl::StrCat(
        "the checkpoint of step ", checkpoint.step(), " is damaged: ", written.message(),
        "; export an earlier one with --step, or have `lockstep resume --steps` write it again"));
  }
  RETURN_IF_ERROR(written);
  return Exported{checkpoint.step(), std::move(warnings)};
}

}  // namespace lockstep
