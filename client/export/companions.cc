#include "client/export/companions.h"

#include <optional>

#include "common/formats/model_folder.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr char kGenerationFile[] = "generation_config.json";
constexpr char kTokenizerFile[] = "tokenizer.json";
constexpr char kTokenizerSettingsFile[] = "tokenizer_config.json";
constexpr char kSpecialTokensFile[] = "special_tokens_map.json";

// Parses the JSON files of a folder as they are asked for, and writes back those that have changed.
class JsonFiles {
 public:
  explicit JsonFiles(FolderContent& files) : files_(files) {}

  bool Has(const std::string& name) const { return files_.contains(name); }

  // Returns the file's object, which is empty if the file is absent or damaged.
  Json& operator[](const std::string& name) {
    if (!parsed_.contains(name)) {
      absl::StatusOr<Json> json = Has(name) ? ParseJsonObject(files_[name]) : Json::object();
      status_.Update(Within(name, json.status()));
      parsed_[name].is_damaged = !json.ok();
      parsed_[name].before = std::move(json).value_or(Json::object());
      parsed_[name].after = parsed_[name].before;
    }
    return parsed_[name].after;
  }

  absl::Status WriteBack() {
    for (const auto& [name, file] : parsed_) {
      if (!file.is_damaged && file.after != file.before) files_[name] = file.after.dump(2) + "\n";
    }
    return status_;
  }

 private:
  struct Versions {
    Json before;
    Json after;
    bool is_damaged = false;
  };

  FolderContent& files_;
  std::map<std::string, Versions> parsed_;
  absl::Status status_;
};

// Returns the value under a key, or null if `object` has none or is no object.
const Json& MemberOf(const Json& object, std::string_view key) {
  static const Json kAbsent;
  return object.contains(key) ? object[key] : kAbsent;
}

std::optional<std::string> KeyWithValue(const Json& object, int64_t id) {
  if (!object.is_object()) return std::nullopt;
  for (const auto& [key, value] : object.items()) {
    if (value == id) return key;
  }
  return std::nullopt;
}

std::optional<std::string> FindAddedToken(int64_t id, JsonFiles& files) {
  for (const Json& token : MemberOf(files[kTokenizerFile], "added_tokens")) {
    if (MemberOf(token, "id") == id) return token.at("content").get<std::string>();
  }
  const Json& decoder = MemberOf(files[kTokenizerSettingsFile], "added_tokens_decoder");
  if (const Json& token = MemberOf(decoder, std::to_string(id)); !token.is_null())
    return token.at("content").get<std::string>();
  return KeyWithValue(files["added_tokens.json"], id);
}

std::optional<std::string> FindOrdinaryToken(int64_t id, JsonFiles& files) {
  if (!files.Has(kTokenizerFile)) return KeyWithValue(files["vocab.json"], id);
  const Json& vocabulary = MemberOf(MemberOf(files[kTokenizerFile], "model"), "vocab");
  // A Unigram model lists its tokens in the order of their ids, each with its score.
  if (vocabulary.is_array() && id >= 0 && id < std::ssize(vocabulary))
    return vocabulary[id].at(0).get<std::string>();
  return KeyWithValue(vocabulary, id);
}

// `role` is a key of the tokenizer's settings, such as eos_token.
void RepeatToken(const std::string& role, const Json& config, JsonFiles& files,
                 std::vector<std::string>& warnings) {
  const std::string key = role + "_id";
  const Json& ids = MemberOf(config, key);
  if (files.Has(kGenerationFile)) files[kGenerationFile][key] = ids;
  if (!files.Has(kTokenizerFile) && !files.Has(kTokenizerSettingsFile) && !files.Has("vocab.json"))
    return;
  if (ids.empty()) {
    files[kTokenizerSettingsFile][role] = nullptr;
    files[kSpecialTokensFile].erase(role);
    return;
  }
  // Of several end tokens, the first ends the documents in training.
  int64_t id = ids.is_array() ? ids[0] : ids;
  if (id < 0) id += config.value("vocab_size", 0);
  std::optional<std::string> token = FindAddedToken(id, files);
  if (!token) {
    token = FindOrdinaryToken(id, files);
    warnings.push_back(absl::StrCat(
        key, " is ", id,
        token ? ", an ordinary token, which Transformers will treat as special in the export"
              : ", which the tokenizer's JSON files lack, so the export's tokenizer keeps its " +
                    role));
  }
  if (!token) return;
  files[kTokenizerSettingsFile][role] = *token;
  if (files.Has(kSpecialTokensFile)) files[kSpecialTokensFile][role] = *token;
  if (role == "pad_token" && MemberOf(files[kTokenizerFile], "padding").is_object())
    files[kTokenizerFile]["padding"].update({{"pad_id", id}, {"pad_token", *token}});
}

const Json& PositionsOf(const Json& config) {
  const Json& general = MemberOf(config, "max_position_embeddings");
  return general.is_null() ? MemberOf(config, "n_positions") : general;
}

// A limit on lengths follows the model's if it was equal to it, and never exceeds it.
void RepeatPositions(const Json& config, JsonFiles& files) {
  const Json& before = PositionsOf(files[kConfigFile]);
  const Json& after = PositionsOf(config);
  if (before == after) return;
  const auto follow = [&](Json& object, const std::string& key) {
    const Json& limit = MemberOf(object, key);
    if (limit.is_number() && (limit == before || limit > after)) object[key] = after;
  };
  follow(files[kGenerationFile], "max_length");
  for (const char* key : {"model_max_length", "max_len", "max_length"})
    follow(files[kTokenizerSettingsFile], key);
  if (files[kTokenizerFile].contains("truncation"))
    follow(files[kTokenizerFile]["truncation"], "max_length");
}

}  // namespace

absl::Status RepeatOverrides(const Json& config, const std::set<std::string>& overridden,
                             FolderContent& files, std::vector<std::string>& warnings) {
  JsonFiles parsed(files);
  try {
    for (const std::string& key : overridden) {
      if (parsed[kGenerationFile].contains(key))
        parsed[kGenerationFile][key] = MemberOf(config, key);
    }
    for (const std::string role : {"bos_token", "eos_token", "pad_token"}) {
      if (overridden.contains(role + "_id")) RepeatToken(role, config, parsed, warnings);
    }
    if (overridden.contains("max_position_embeddings") || overridden.contains("n_positions"))
      RepeatPositions(config, parsed);
  } catch (const Json::exception& error) {
    return BadInput("the tokenizer's files are damaged: ", error.what());
  }
  return parsed.WriteBack();
}

}  // namespace lockstep
