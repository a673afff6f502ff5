#include "worker/engine/text/tokenizer.h"

#include <algorithm>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "common/status.h"
#include "worker/engine/text/characters.h"

namespace lockstep {
namespace {

// Text that has not arrived yet may change the words within this many bytes of the end.
constexpr size_t kUnsettledBytes = 1024;
constexpr size_t kMaxWordBytes = 4 << 20;

// GPT-2's pattern for words, by which a ByteLevel step splits unless its use_regex is false.
constexpr char kByteLevelWords[] =
    R"('(?:[stmd]|re|ve|ll)| ?(?:\p{L}+|\p{N}+|[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+)";

}  // namespace

absl::StatusOr<Tokenizer> Tokenizer::Read(const Json& file, bool splits_special_tokens) {
  Tokenizer tokenizer;
  std::vector<std::string> problems;
  const auto check = [&](const absl::Status& status) {
    if (!status.ok()) problems.emplace_back(status.message());
    return status.ok();
  };
  try {
    if (file.value("version", "1.0") != "1.0")
      check(BadInput("its version is ", file["version"].dump()));
    absl::StatusOr<Merges> merges = Merges::Read(file.at("model"));
    if (check(merges.status())) tokenizer.merges_ = *std::move(merges);
    check(tokenizer.ReadNormalizer(file.value("normalizer", Json())));
    if (check(tokenizer.ReadPreTokenizer(file.value("pre_tokenizer", Json()))) &&
        !tokenizer.is_byte_level_)
      check(BadInput("it has no ByteLevel step"));
    check(tokenizer.ReadPostProcessor(file.value("post_processor", Json())));
    if (problems.empty()) check(tokenizer.ReadAddedTokens(file, splits_special_tokens));
  } catch (const Json::exception& error) {
    if (problems.empty()) return BadInput("it is damaged: ", error.what());
  }
  if (problems.empty()) return tokenizer;
  return BadInput(absl::StrJoin(problems, ", "), ", and only plain byte-level BPE is built in; ",
                  "give the file as `dataset`, which Transformers tokenises");
}

absl::Status Tokenizer::ReadAddedTokens(const Json& file, bool splits_special_tokens) {
  if (!file.contains("added_tokens")) return absl::OkStatus();
  // The tokenizers library disregards the ids that the list states. A token has its id in the
  // vocabulary, or else the next free one. Of a token that is listed twice, the last flags count.
  const Json& vocabulary = file.at("model").at("vocab");
  auto next_id = static_cast<int32_t>(vocabulary.size());
  std::vector<std::pair<int32_t, const Json*>> entries;
  absl::flat_hash_map<std::string, size_t> places;
  for (const Json& entry : file["added_tokens"]) {
    const std::string content = entry.at("content");
    if (content.empty()) continue;
    const auto [place, is_new] = places.try_emplace(content, entries.size());
    if (is_new) {
      entries.emplace_back(
          vocabulary.contains(content) ? vocabulary[content].get<int32_t>() : next_id++, nullptr);
    }
    entries[place->second].second = &entry;
  }
  for (const auto& [id, entry] : entries) {
    const bool is_special = entry->value("special", false);
    const bool is_normalised = entry->value("normalized", !is_special);
    AddedToken token = {.content = entry->at("content"),
                        .id = id,
                        .is_single_word = entry->value("single_word", false),
                        .strips_left = entry->value("lstrip", false),
                        .strips_right = entry->value("rstrip", false),
                        .stays_text = is_special && splits_special_tokens};
    if (is_normalised && composes_) {
      ASSIGN_OR_RETURN(token.content, Compose(token.content));
    }
    (is_normalised ? normalised_tokens_ : raw_tokens_).Add(std::move(token));
  }
  return absl::OkStatus();
}

absl::Status Tokenizer::ReadNormalizer(const Json& step) {
  if (step.is_null()) return absl::OkStatus();
  if (step.at("type") == "Sequence") {
    for (const Json& part : step.at("normalizers")) RETURN_IF_ERROR(ReadNormalizer(part));
    return absl::OkStatus();
  }
  if (step["type"] != "NFC") return BadInput("its normalizer is ", step["type"].dump());
  composes_ = true;
  return absl::OkStatus();
}

absl::Status Tokenizer::ReadPreTokenizer(const Json& step) {
  if (step.is_null()) return absl::OkStatus();
  const std::string type = step.at("type");
  if (type == "Sequence") {
    for (const Json& part : step.at("pretokenizers")) RETURN_IF_ERROR(ReadPreTokenizer(part));
    return absl::OkStatus();
  }
  if (is_byte_level_) return BadInput("its pre-tokenizer has a step after ByteLevel");
  std::string expression;
  bool keeps_gaps = true;
  if (type == "ByteLevel") {
    if (step.value("add_prefix_space", true)) return BadInput("it sets add_prefix_space");
    is_byte_level_ = true;
    if (!step.value("use_regex", true)) return absl::OkStatus();
    expression = kByteLevelWords;
  } else if (type == "Digits") {
    expression = step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)";
  } else if (type == "Split") {
    keeps_gaps = step.at("behavior") == "Isolated";
    if (!keeps_gaps && !(step["behavior"] == "Removed" && step.value("invert", false))) {
      return BadInput("it splits with the behavior ", step["behavior"].dump());
    }
    const Json& pattern = step.at("pattern");
    expression = pattern.contains("Regex")
                     ? pattern["Regex"].get<std::string>()
                     : Pattern::Quote(pattern.at("String").get<std::string>());
  } else {
    return BadInput("its pre-tokenizer is ", type);
  }
  ASSIGN_OR_RETURN(Pattern pattern, Pattern::Compile(expression));
  splitters_.push_back({std::move(pattern), keeps_gaps});
  return absl::OkStatus();
}

absl::Status Tokenizer::ReadPostProcessor(const Json& step) {
  if (step.is_null() || step.at("type") == "ByteLevel") return absl::OkStatus();
  if (step["type"] == "Sequence") {
    for (const Json& part : step.at("processors")) RETURN_IF_ERROR(ReadPostProcessor(part));
    return absl::OkStatus();
  }
  if (step["type"] != "TemplateProcessing")
    return BadInput("its post-processor is ", step["type"].dump());
  if (!prefix_.empty() || !suffix_.empty()) return BadInput("it has several templates");
  int texts = 0;
  for (const Json& part : step.at("single")) {
    if (part.contains("Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = part.at("SpecialToken").at("id");
    for (const Json& id : step.at("special_tokens").at(name).at("ids"))
      (texts == 0 ? prefix_ : suffix_).push_back(id);
  }
  return texts == 1 ? absl::OkStatus() : BadInput("its template has the text ", texts, " times");
}

absl::Status Tokenizer::Encode(std::string_view text, bool ends_document, TokenIds& ids) {
  if (!std::exchange(in_document_, !ends_document))
    ids.insert(ids.end(), prefix_.begin(), prefix_.end());
  if (std::max({raw_tokens_.held_bytes(), held_marks_.size(), normalised_tokens_.held_bytes(),
                held_words_.size()}) > kMaxWordBytes)
    return BadInput("it has a word longer than 4 MiB");
  const auto take = [&](std::string_view plain, std::optional<int32_t> id) -> absl::Status {
    RETURN_IF_ERROR(NormaliseAndEncode(plain, id || ends_document, ids));
    if (id) ids.push_back(*id);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(raw_tokens_.Split(text, ends_document, take));
  if (ends_document) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return absl::OkStatus();
}

absl::Status Tokenizer::NormaliseAndEncode(std::string_view text, bool is_complete, TokenIds& ids) {
  std::string composed;
  if (composes_) {
    ASSIGN_OR_RETURN(composed, Compose(held_marks_.append(text)));
    const size_t settled = is_complete ? composed.size() : SettledByComposition(composed);
    held_marks_ = composed.substr(settled);
    text = std::string_view(composed).substr(0, settled);
  }
  const auto take = [&](std::string_view plain, std::optional<int32_t> id) -> absl::Status {
    RETURN_IF_ERROR(EncodeWords(plain, id || is_complete, ids));
    if (id) ids.push_back(*id);
    return absl::OkStatus();
  };
  return normalised_tokens_.Split(text, is_complete, take);
}

absl::Status Tokenizer::EncodeWords(std::string_view passage, bool is_complete, TokenIds& ids) {
  const std::string text = std::exchange(held_words_, {}).append(passage);
  ASSIGN_OR_RETURN(std::vector<std::string_view> words, SplitIntoWords(text));
  if (!is_complete) {
    // How a pattern splits consecutive spaces depends on where they end, which may be up to two
    // words later.
    const auto end_of = [&](std::string_view word) {
      return word.data() + word.size() - text.data();
    };
    while (!words.empty() && end_of(words.back()) + kUnsettledBytes > text.size()) words.pop_back();
    words.resize(words.size() - std::min<size_t>(2, words.size()));
    held_words_ = text.substr(words.empty() ? 0 : end_of(words.back()));
  }
  for (const std::string_view word : words) merges_.Encode(word, ids);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string_view>> Tokenizer::SplitIntoWords(
    std::string_view text) const {
  std::vector<std::string_view> words;
  if (!text.empty()) words.push_back(text);
  for (const Splitter& splitter : splitters_) {
    for (const std::string_view part : std::exchange(words, {})) {
      // The text before `done` has become words, and the next search begins at `from`.
      for (size_t done = 0, from = 0; done < part.size();) {
        ASSIGN_OR_RETURN(const std::optional<Pattern::Match> found,
                         splitter.pattern.Find(part, from));
        const auto [begin, end] = found.value_or(Pattern::Match{part.size(), part.size()});
        if (splitter.keeps_gaps && begin > done) words.push_back(part.substr(done, begin - done));
        if (end > begin) words.push_back(part.substr(begin, end - begin));
        done = end;
        // An empty match splits the text too, and the search then moves on by a character.
        from = end > begin ? end : end + CharacterAt(part, end).size();
      }
    }
  }
  return words;
}

}  // namespace lockstep
