#include "worker/engine/text/tokenizer_folder.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/status.h"

namespace lockstep {
namespace {

// The special tokens that every tokenizer may name, in the order in which Transformers adds them.
constexpr auto kTokenRoles = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});

// A token is written as its text, or as an object with its `content` and its flags.
std::string ContentOf(const Json& token) { return token.is_object() ? token.at("content") : token; }

Json AsSpecial(const Json& token) {
  Json entry = token.is_object() ? token : Json{{"content", ContentOf(token)}};
  entry["special"] = true;
  return entry;
}

const Json& ExtraTokens(const Json& settings) {
  static const Json kNoTokens;
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    if (settings.contains(key)) return settings[key];
  }
  return kNoTokens;
}

// Returns the special tokens that have a role of the model's own, such as image_token.
std::vector<Json> TokensWithOwnRoles(const Json& settings) {
  std::vector<Json> tokens;
  for (const auto& [key, value] : settings.items()) {
    if (key.ends_with("_token") && std::ranges::count(kTokenRoles, key) == 0 &&
        (value.is_string() || value.contains("content")))
      tokens.push_back(AsSpecial(value));
  }
  if (ExtraTokens(settings).is_object()) {
    for (const Json& token : ExtraTokens(settings)) tokens.push_back(AsSpecial(token));
  }
  return tokens;
}

std::vector<Json> SpecialTokens(const Json& settings) {
  std::vector<Json> tokens;
  for (const std::string_view role : kTokenRoles) {
    const auto token = settings.find(role);
    if (token != settings.end() && !token->is_null()) tokens.push_back(AsSpecial(*token));
  }
  for (Json& token : TokensWithOwnRoles(settings)) tokens.push_back(std::move(token));
  if (ExtraTokens(settings).is_array()) {
    for (const Json& token : ExtraTokens(settings)) tokens.push_back(AsSpecial(token));
  }
  return tokens;
}

// Takes the settings of special_tokens_map.json into `settings`, as Transformers does.
void MergeSpecialTokensMap(const Json& map, Json& settings) {
  for (const auto& [key, value] : map.items()) {
    if (key == "extra_special_tokens" && value.is_array() && ExtraTokens(settings).is_array()) {
      Json both = ExtraTokens(settings);
      both.insert(both.end(), value.begin(), value.end());
      settings[key] = std::move(both);
    } else if (key != "additional_special_tokens" || !settings.contains(key)) {
      settings[key] = value;
    }
  }
}

// Returns the tokens that the files beside tokenizer.json list with an id, in the order of the ids.
absl::StatusOr<std::map<int64_t, Json>> NumberedTokens(const Json& settings, const Json& file,
                                                       JsonFileReader read) {
  std::map<int64_t, Json> tokens;
  if (settings.contains("added_tokens_decoder")) {
    for (const auto& [key, token] : settings["added_tokens_decoder"].items()) {
      int64_t id = 0;
      if (!absl::SimpleAtoi(key, &id))
        return BadInput("added_tokens_decoder has the key ", key, ", which must be an id");
      tokens[id] = token;
    }
    return tokens;
  }
  std::set<std::string> special;
  for (const Json& token : SpecialTokens(settings)) special.insert(ContentOf(token));
  ASSIGN_OR_RETURN(const Json ids, read("added_tokens.json"));
  for (const auto& [content, id] : ids.items())
    tokens[id.get<int64_t>()] = {{"content", content}, {"special", special.contains(content)}};
  for (const Json& token : file.at("added_tokens")) tokens.erase(token.value("id", int64_t{-1}));
  return tokens;
}

// Appends to the added tokens of `file` those that Transformers adds. A token that is listed again
// keeps its id, and takes the later flags.
absl::Status AppendTokens(const Json& settings, JsonFileReader read, Json& file) {
  Json& added = file["added_tokens"];
  if (added.is_null()) added = Json::array();
  ASSIGN_OR_RETURN(const auto numbered, NumberedTokens(settings, file, read));
  for (const auto& [id, token] : numbered) added.push_back(token);
  std::set<std::string> known;
  for (const Json& token : added) known.insert(ContentOf(token));

  // The ids of such tokens would depend on the order of the keys of a JSON object.
  std::set<std::string> unnumbered;
  for (const Json& token : TokensWithOwnRoles(settings)) {
    const std::string content = ContentOf(token);
    if (!known.contains(content) && !file.at("model").at("vocab").contains(content))
      unnumbered.insert(content);
  }
  if (unnumbered.size() > 1) {
    return BadInput("no file gives the ids of the special tokens ", absl::StrJoin(unnumbered, ", "),
                    "; load the tokenizer with Transformers, and save it again");
  }
  for (const Json& token : SpecialTokens(settings)) {
    if (known.insert(ContentOf(token)).second) added.push_back(token);
  }
  return absl::OkStatus();
}

absl::Status CheckTokenizerSettings(const Json& settings, const Json& file) {
  std::vector<std::string_view> refused;
  if (settings.value("add_prefix_space", Json()) == true) refused.emplace_back("add_prefix_space");
  if (settings.contains("fast_tokenizer_files")) refused.emplace_back("fast_tokenizer_files");
  // Mistral's corrected pattern differs from its first one in that it tells the cases apart.
  if (settings.value("fix_mistral_regex", Json()) == true &&
      !absl::StrContains(file.value("pre_tokenizer", Json()).dump(), "p{Lu}"))
    refused.emplace_back("fix_mistral_regex");
  if (refused.empty()) return absl::OkStatus();
  return BadInput("it sets ", absl::StrJoin(refused, " and "),
                  ", by which Transformers departs from tokenizer.json; remove that, or give the "
                  "file as `dataset`, which Transformers tokenises");
}

}  // namespace

absl::StatusOr<Tokenizer> ReadTokenizerFolder(const std::string& folder, JsonFileReader read) {
  ASSIGN_OR_RETURN(Json file, read("tokenizer.json"));
  ASSIGN_OR_RETURN(Json settings, read("tokenizer_config.json"));
  // Transformers reads the two older files only if the settings do not list the added tokens.
  if (!settings.contains("added_tokens_decoder")) {
    ASSIGN_OR_RETURN(const Json map, read("special_tokens_map.json"));
    MergeSpecialTokensMap(map, settings);
  }
  const std::string settings_name = folder + "/tokenizer_config.json";
  try {
    RETURN_IF_ERROR(Within(settings_name, AppendTokens(settings, read, file)));
  } catch (const Json::exception& error) {
    return BadInput(folder, ": a list of added or special tokens is damaged: ", error.what());
  }
  const bool splits_special_tokens = settings.value("split_special_tokens", Json()) == true;
  ASSIGN_OR_RETURN(Tokenizer tokenizer, Within(folder + "/tokenizer.json",
                                               Tokenizer::Read(file, splits_special_tokens)));
  RETURN_IF_ERROR(Within(settings_name, CheckTokenizerSettings(settings, file)));
  return tokenizer;
}

}  // namespace lockstep
