#include "client/model_folder.h"

#include <algorithm>
#include <array>

#include "common/status.h"

namespace lockstep {

absl::StatusOr<std::vector<std::string>> ListModelFolder(const Path& folder, bool with_weights) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) {
    return BadInput("cannot read the folder ", folder.string(), ": ", error.message(),
                    "; give a local folder, such as `hf download NAME --local-dir DIR` makes");
  }
  std::vector<std::string> names = {"config.json"};
  for (const auto& entry : entries) {
    std::string name = entry.path().filename().string();
    const bool is_weights = name == "model.safetensors.index.json" ||
                            (name.starts_with("model") && name.ends_with(".safetensors"));
    if (IsCompanion(name) || (with_weights && is_weights)) names.push_back(std::move(name));
  }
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
