#include "common/formats/model_folder.h"

#include <algorithm>
#include <array>

#include "common/formats/manifest.h"
#include "common/status.h"

namespace lockstep {
namespace {

bool IsWeights(std::string_view name) {
  return name == kIndexFile || (name.starts_with("model") && name.ends_with(".safetensors"));
}

bool IsSharded(std::string_view name) {
  return name == kManifestFile || (name.starts_with("shard-") && name.ends_with(".safetensors"));
}

absl::StatusOr<std::vector<std::string>> List(const Path& folder,
                                              absl::FunctionRef<bool(std::string_view)> wanted) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) {
    return BadInput("cannot read the folder ", folder.string(), ": ", error.message(),
                    "; give a local folder, such as `hf download NAME --local-dir DIR` makes");
  }
  std::vector<std::string> names;
  for (const auto& entry : entries) {
    std::string name = entry.path().filename().string();
    if (wanted(name)) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListModelFolder(const Path& folder, bool with_weights) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, List(folder, [&](std::string_view name) {
                     return IsCompanion(name) || (with_weights && IsWeights(name));
                   }));
  names.emplace_back("config.json");
  return names;
}

bool IsShardedExport(const Path& folder) {
  std::error_code unreadable;
  return exists(folder / kManifestFile, unreadable) && exists(folder / ShardFile(0), unreadable);
}

absl::StatusOr<std::vector<std::string>> ListWeights(const Path& folder) {
  ASSIGN_OR_RETURN(std::vector<std::string> names,
                   List(folder, IsShardedExport(folder) ? IsSharded : IsWeights));
  if (names.empty()) return BadInput(folder.string(), " has no model.safetensors");
  return names;
}

bool IsCompanion(std::string_view name) {
  constexpr auto kCompanions = std::to_array<std::string_view>(
      {"added_tokens.json", "chat_template.jinja", "chat_template.json", "generation_config.json",
       "merges.txt", "special_tokens_map.json", "tokenizer.json", "tokenizer.model",
       "tokenizer_config.json", "vocab.json"});
  return std::ranges::count(kCompanions, name) > 0;
}

}  // namespace lockstep
