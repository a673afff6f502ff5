#include "client/export/export_folder.h"

#include <fnmatch.h>

#include <algorithm>

#include "common/formats/manifest.h"
#include "common/formats/model_folder.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {
namespace {

// Whether the folder has the adapter or the config.json of a model which the export replaces. An
// export without a config of its own may go beside one that the user saved for it. Such a config
// differs from an earlier export's, in that Transformers writes only one name for the dtype.
bool HoldsEarlierModel(const Path& folder, const FolderContent& files) {
  if (Exists(folder / kAdapterFile) || Exists(folder / kAdapterWeightsFile)) return true;
  constexpr int64_t kMaxConfigBytes = 16 << 20;
  const Json config = ParseJsonObject(ReadFile(folder / kConfigFile, kMaxConfigBytes).value_or(""))
                          .value_or(Json());
  // Beside a config.json, Transformers would look for an adapter's base in this folder.
  if (files.contains(kConfigFile) || files.contains(kAdapterFile))
    return config.contains("model_type");
  return config.contains("dtype") && config.contains("torch_dtype");
}

absl::Status SetStaleFilesAside(const Path& folder, const FolderContent& files,
                                std::vector<std::string>& warnings) {
  auto stale = ListTokenizerFolder(folder).value_or(std::vector<std::string>());
  if (Exists(folder / kConfigFile)) stale.emplace_back(kConfigFile);
  std::ranges::move(ListChatTemplates(folder), std::back_inserter(stale));
  std::erase_if(stale, [&](const std::string& name) {
    return files.contains(name) || (name != kConfigFile && !IsLoadedCompanion(name));
  });
  if (stale.empty()) return absl::OkStatus();
  std::ranges::sort(stale);
  for (const std::string& name : stale)
    RETURN_IF_ERROR(Rename(folder / name, folder / (name + kStaleSuffix)));
  warnings.push_back(absl::StrCat(folder.string(), " held files of an earlier model, whose names ",
                                  "now end in ", kStaleSuffix, ": ", BoundedList(stale)));
  return absl::OkStatus();
}

// Removes `entry`, and the numbered files that an export writes with it.
void RemoveWeights(const Path& folder, std::string_view entry) {
  if (!Exists(folder / entry) || (entry == kManifestFile && !IsShardedExport(folder))) return;
  Remove(folder / entry);
  if (entry == kWholeFile || entry == kAdapterWeightsFile) return;
  const char* glob =
      entry == kManifestFile ? "shard-[0-9]*.safetensors" : "model-[0-9]*-of-[0-9]*.safetensors";
  std::error_code unreadable;
  for (const auto& file : std::filesystem::directory_iterator(folder, unreadable)) {
    if (fnmatch(glob, file.path().filename().c_str(), 0) == 0) Remove(file.path());
  }
}

}  // namespace

absl::Status PrepareFolder(const Path& folder, std::initializer_list<std::string_view> entries) {
  for (const std::string_view other : {kWholeFile, kIndexFile, kManifestFile, kAdapterFile}) {
    const std::string_view entry = other == kAdapterFile ? kAdapterWeightsFile : other;
    if (std::ranges::count(entries, entry) > 0 || !Exists(folder / other)) continue;
    if (other == kManifestFile && !IsShardedExport(folder)) continue;
    return BadInput(folder.string(), " holds weights in another form (", other,
                    "); remove them, or export to another folder");
  }
  return MakeFolder(folder);
}

absl::Status ReplaceFiles(const Path& folder, std::string_view entry, const FolderContent& files,
                          std::vector<std::string>& warnings) {
  if (HoldsEarlierModel(folder, files))
    RETURN_IF_ERROR(SetStaleFilesAside(folder, files, warnings));
  RemoveWeights(folder, entry);
  for (const auto& [name, content] : files) {
    RETURN_IF_ERROR(MakeFolder((folder / name).parent_path()));
    RETURN_IF_ERROR(WriteFile(folder / name, content));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
