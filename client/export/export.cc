#include "client/export/export.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <limits>

#include "client/export/checkpoint_reader.h"
#include "client/export/export_folder.h"
#include "client/export/floats.h"
#include "client/export/merger.h"
#include "client/export/sharded_export.h"
#include "client/export/side_files.h"
#include "client/export/sources.h"
#include "client/export/weight_files.h"
#include "client/hold.h"
#include "client/signal_catcher.h"
#include "common/formats/manifest.h"
#include "common/formats/model_folder.h"
#include "common/spec/names.h"
#include "common/status.h"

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

bool ExportsAdapter(const v1::JobSpec& run, const ExportOptions& options) {
  return run.model().has_lora() && !options.merges;
}

absl::Status CheckMergeable(const v1::Model& model) {
  if (!model.has_lora())
    return BadInput(
        "--merge needs a job with model.lora; without it, an export is the whole model");
  const bool reads_folder = model.init() != v1::Model::RANDOM && !model.has_weights();
  const std::string& base = reads_folder ? model.hugging_face() : model.weights().from();
  if (!AsRootPath(base)) return absl::OkStatus();
  return BadInput("--merge cannot download the base from the data root ", base, "; export the ",
                  "adapter, and merge it with PEFT's merge_and_unload where the base is");
}

WeightFiles LayOutModel(const StoredTensors& tensors, const v1::Checkpoint& checkpoint,
                        const ExportOptions& options) {
  const bool is_archive = checkpoint.config_json().empty();
  const int64_t usual = options.format == ExportFormat::kSliced ? 1
                        : is_archive ? std::numeric_limits<int64_t>::max()
                                     : kTransformersFileBytes;
  return SplitIntoFiles(tensors, options.max_file_bytes > 0 ? options.max_file_bytes : usual);
}

absl::StatusOr<std::vector<std::string>> WriteExport(Connection& connection, const v1::Job& job,
                                                     const v1::JobSpec& run,
                                                     const v1::Checkpoint& checkpoint,
                                                     const Path& folder,
                                                     const ExportOptions& options) {
  const bool is_adapter = ExportsAdapter(run, options);
  const bool is_sharded = options.format == ExportFormat::kSharded;
  const auto named = std::ranges::find(kFloatNames, options.dtype, &FloatNames::flag);
  const FloatNames floats = named == kFloatNames.end() ? FloatNames() : *named;
  const ExportSources sources =
      is_adapter ? SourcesOfAdapter(checkpoint) : SourcesIn(checkpoint, !is_sharded);
  ASSIGN_OR_RETURN(StoredTensors tensors, ChooseTensors(sources.tensors, options.exclude));
  for (auto& [name, tensor] : tensors) {
    if (!floats.stored.empty() && IsFloat(tensor.dtype)) tensor.dtype = floats.stored;
  }
  WeightFiles layout = is_adapter ? WeightFiles{{kAdapterWeightsFile, tensors}}
                                  : LayOutModel(tensors, checkpoint, options);
  // A loader finds the weights through this file.
  const std::string entry = is_sharded           ? kManifestFile
                            : layout.size() == 1 ? layout.begin()->first
                                                 : kIndexFile;
  RETURN_IF_ERROR(PrepareFolder(folder, {entry}));

  std::vector<std::string> warnings;
  const absl::StatusOr<FolderContent> files =
      FilesBesideWeights(connection, job, run, checkpoint, is_adapter, floats.config, warnings);
  RETURN_IF_ERROR(files.status());
  const auto replace_files = [&] { return ReplaceFiles(folder, entry, *files, warnings); };
  CheckpointReader reader(connection, job, checkpoint, folder);
  const auto write = [&]() -> absl::Status {
    if (is_sharded) return WriteSharded(reader, tensors, folder, replace_files);
    if (!options.merges)
      return WriteWeights(reader, sources, nullptr, std::move(layout), folder, replace_files);
    ASSIGN_OR_RETURN(Merger merger, Merger::Create(reader, folder));
    return WriteWeights(reader, sources, &merger, std::move(layout), folder, replace_files);
  };
  const absl::Status written = write();
  if (absl::IsDataLoss(written)) {
    return absl::DataLossError(absl::StrCat(
        "the checkpoint of step ", checkpoint.step(), " is damaged: ", written.message(),
        "; export an earlier one with --step, or have `lockstep resume --steps` write it again"));
  }
  RETURN_IF_ERROR(written);
  return warnings;
}

}  // namespace

std::vector<std::string> ExportDtypes() {
  std::vector<std::string> flags;
  for (const FloatNames& names : kFloatNames) flags.emplace_back(names.flag);
  return flags;
}

absl::Status CheckExportOptions(const v1::JobSpec& run, const ExportOptions& options) {
  if (options.format != ExportFormat::kConsolidated && options.max_file_bytes > 0)
    return BadInput("--max-shard-size applies only to the consolidated format");
  if (options.format == ExportFormat::kSharded && !options.dtype.empty())
    return BadInput("--dtype does not apply to the sharded format, which keeps the exact state");
  if (options.format == ExportFormat::kSharded && run.model().has_lora()) {
    return BadInput("the sharded format does not apply to a LoRA job, whose shards lack the base; ",
                    "leave out --format, or go on from its exact state with `lockstep fork`");
  }
  const bool splits = options.format == ExportFormat::kSliced || options.max_file_bytes > 0;
  if (ExportsAdapter(run, options) && splits) {
    return BadInput("PEFT reads an adapter from one file; leave out --format and ",
                    "--max-shard-size, or add --merge");
  }
  return options.merges ? CheckMergeable(run.model()) : absl::OkStatus();
}

absl::Status PrepareExportFolder(const v1::JobSpec& run, const Path& folder,
                                 const ExportOptions& options) {
  return ExportsAdapter(run, options) ? PrepareFolder(folder, {kAdapterWeightsFile})
                                      : PrepareFolder(folder, {kWholeFile, kIndexFile});
}

absl::StatusOr<Exported> Export(Connection& connection, const v1::Job& job, int run,
                                const Path& folder, const ExportOptions& options) {
  const v1::JobSpec& spec = job.runs(run).spec();
  RETURN_IF_ERROR(CheckExportOptions(spec, options));
  const SignalCatcher catcher;
  AtomicFile::RemoveLeftovers(folder);
  const Hold hold(connection);
  ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint,
                   connection.Checkpoint(job.id(), job.runs(run).name(), options.step, hold.id()));
  RETURN_IF_ERROR(CheckManifest(checkpoint));
  ASSIGN_OR_RETURN(std::vector<std::string> warnings,
                   WriteExport(connection, job, spec, checkpoint, folder, options));
  return Exported{checkpoint.step(), std::move(warnings)};
}

}  // namespace lockstep
