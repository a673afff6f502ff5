#include "common/formats/model_folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/formats/manifest.h"
#include "common/formats/trace_folder.h"
#include "common/io/json.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr auto kLoadedCompanions = std::to_array<const char*>({"*.jinja",
                                                               "*.model",
                                                               "*.spm",
                                                               "*.tiktoken",
                                                               "*processor_config.json",
                                                               "*tokenizer_config.json",
                                                               "added_tokens.json",
                                                               "bpe.codes",
                                                               "chat_template.json",
                                                               "generation_config.json",
                                                               "merges.txt",
                                                               "normalizer.json",
                                                               "special_tokens_map.json",
                                                               "tekken*.json",
                                                               "tokenization_*.py",
                                                               "tokenizer.*.json",
                                                               "tokenizer.json",
                                                               "tokenizer.model.*",
                                                               "vocab.json",
                                                               "vocab.txt"});
constexpr auto kLicences =
    std::to_array<const char*>({"LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*"});

// Whether `name` is the name of a file, and no path, and matches one of the globs.
bool MatchesAny(std::string_view name, std::span<const char* const> globs) {
  const std::string text(name);
  const auto matches = [&](const char* glob) {
    return fnmatch(glob, text.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0;
  };
  return !absl::StrContains(name, '\0') && std::ranges::any_of(globs, matches);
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
                    "; give a local folder, or hf://ORG/NAME for a model on the hub");
  }
  std::vector<std::string> names;
  for (const auto& entry : entries) {
    std::string name = entry.path().filename().string();
    if (wanted(name) && !entry.is_directory(error)) names.push_back(std::move(name));
  }
  return names;
}

// Returns the files that the folder's index names. If the index is damaged, the engine says so.
std::set<std::string, std::less<>> IndexedFiles(const Path& folder) {
  constexpr int64_t kMaxIndexBytes = 256 << 20;
  Json index = ParseJsonObject(ReadFile(folder / kIndexFile, kMaxIndexBytes).value_or(""))
                   .value_or(Json::object());
  std::set<std::string, std::less<>> files;
  for (const Json& file : index["weight_map"]) {
    if (file.is_string()) files.insert(file.get<std::string>());
  }
  return files;
}

absl::StatusOr<std::vector<std::string>> ListWholeWeights(const Path& folder) {
  const auto indexed = IndexedFiles(folder);
  return List(folder, [&](std::string_view name) {
    return name == kWholeFile || name == kIndexFile || name == kAdapterFile ||
           (indexed.contains(name) && name.ends_with(".safetensors"));
  });
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ListModelFolder(const Path& folder, bool with_weights) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, List(folder, IsCompanion));
  if (Exists(folder / kAdapterFile) && !Exists(folder / kConfigFile)) {
    return BadInput(folder.string(), " holds a PEFT adapter and no model; give it as ",
                    "model.lora.from beside its base model, or export it with --merge");
  }
  if (with_weights) {
    ASSIGN_OR_RETURN(const std::vector<std::string> weights, ListWholeWeights(folder));
    names.insert(names.end(), weights.begin(), weights.end());
  }
  names.emplace_back(kConfigFile);
  return names;
}

absl::StatusOr<std::vector<std::string>> ListTokenizerFolder(const Path& folder) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, List(folder, IsCompanion));
  if (names.empty()) return BadInput(folder.string(), " has no file of a tokenizer");
  return names;
}

bool IsShardedExport(const Path& folder) {
  std::error_code unreadable;
  return exists(folder / kManifestFile, unreadable) && exists(folder / ShardFile(0), unreadable);
}

absl::StatusOr<std::vector<std::string>> ListWeights(const Path& folder) {
  ASSIGN_OR_RETURN(std::vector<std::string> names,
                   IsShardedExport(folder) ? List(folder, IsSharded) : ListWholeWeights(folder));
  if (names.empty()) return BadInput(folder.string(), " has no model.safetensors");
  return names;
}

absl::StatusOr<std::vector<std::string>> ListFilesOfSteps(const Path& folder) {
  return List(folder, IsFileOfStep);
}

std::vector<std::string> ListChatTemplates(const Path& folder) {
  const auto is_template = [](std::string_view name) {
    return MatchesAny(name, std::array{"*.jinja"});
  };
  std::vector<std::string> names =
      List(folder / kTemplateFolder, is_template).value_or(std::vector<std::string>());
  for (std::string& name : names) name = absl::StrCat(kTemplateFolder, "/", name);
  return names;
}

bool IsCompanion(std::string_view name) {
  return IsLoadedCompanion(name) || MatchesAny(name, kLicences);
}

bool IsLoadedCompanion(std::string_view name) {
  if (name.ends_with(kStaleSuffix)) return false;
  if (absl::ConsumePrefix(&name, absl::StrCat(kTemplateFolder, "/")))
    return MatchesAny(name, std::array{"*.jinja"});
  return MatchesAny(name, kLoadedCompanions);
}

}  // namespace lockstep
