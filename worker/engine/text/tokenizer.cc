#include "worker/engine/text/tokenizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "common/status.h"

namespace lockstep {
namespace {

// Text that has not arrived yet may change the words within this many bytes of the end, or complete
// an added token there.
constexpr size_t kUnsettledBytes = 1024;
constexpr size_t kMaxWordBytes = 4 << 20;

// GPT-2's pattern for words, by which a ByteLevel step splits unless its use_regex is false.
constexpr char kByteLevelWords[] =
    R"('(?:[stmd]|re|ve|ll)| ?(?:\p{L}+|\p{N}+|[^\s\p{L}\p{N}]+)|\s+(?!\S)|\s+)";

// Normalises text to NFC.
absl::StatusOr<std::string> Compose(std::string_view text) {
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &result, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<void, decltype(&std::free)> owner(result, std::free);
  if (size < 0) return BadInput("cannot normalise the text: ", utf8proc_errmsg(size));
  return std::string(reinterpret_cast<const char*>(result), size);
}

}  // namespace

absl::StatusOr<Tokenizer> Tokenizer::Read(const Json& file) {
  const auto read = [&]() -> absl::StatusOr<Tokenizer> {
    ASSIGN_OR_RETURN(Merges merges, Merges::Read(file.at("model")));
    Tokenizer tokenizer(std::move(merges));
    RETURN_IF_ERROR(tokenizer.ReadAddedTokens(file.value("added_tokens", Json::array())));
    RETURN_IF_ERROR(tokenizer.ReadNormalizer(file.value("normalizer", Json())));
    RETURN_IF_ERROR(tokenizer.ReadPreTokenizer(file.value("pre_tokenizer", Json())));
    RETURN_IF_ERROR(tokenizer.ReadPostProcessor(file.value("post_processor", Json())));
    if (!tokenizer.is_byte_level_) return BadInput("it has no ByteLevel step");
    return tokenizer;
  };
  try {
    absl::StatusOr<Tokenizer> tokenizer = read();
    if (tokenizer.ok()) return tokenizer;
    return BadInput(tokenizer.status().message(), ", and only plain byte-level BPE is built in; ",
                    "tokenise with Transformers, and give the ids as `tokens`");
  } catch (const Json::exception& error) {
    return BadInput("it is damaged: ", error.what());
  }
}

absl::Status Tokenizer::ReadAddedTokens(const Json& tokens) {
  std::vector<std::pair<size_t, std::string>> choices;
  for (const Json& token : tokens) {
    const std::string content = token.at("content");
    if (content.size() > kUnsettledBytes) return BadInput("it has an added token above 1 KiB");
    std::string choice = Pattern::Quote(content);
    if (token.value("single_word", false)) choice = absl::StrCat(R"((?<!\w))", choice, R"((?!\w))");
    choices.emplace_back(content.size(),
                         absl::StrCat(token.value("lstrip", false) ? R"(\s*)" : "", choice,
                                      token.value("rstrip", false) ? R"(\s*)" : "",
                                      "(*MARK:", token.at("id").get<int32_t>(), ")"));
  }
  if (choices.empty()) return absl::OkStatus();
  // Where several added tokens start at the same place, the longest wins.
  std::ranges::sort(choices, std::greater());
  const auto append = [](std::string* out, const auto& choice) { *out += choice.second; };
  ASSIGN_OR_RETURN(added_tokens_, Pattern::Compile(absl::StrJoin(choices, "|", append)));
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
  TokenIds* side = &prefix_;
  for (const Json& part : step.at("single")) {
    if (part.contains("Sequence")) {
      side = &suffix_;
      continue;
    }
    const std::string name = part.at("SpecialToken").at("id");
    for (const Json& id : step.at("special_tokens").at(name).at("ids")) side->push_back(id);
  }
  return absl::OkStatus();
}

absl::Status Tokenizer::Encode(std::string_view text, bool ends_document, TokenIds& ids) {
  if (!std::exchange(in_document_, !ends_document))
    ids.insert(ids.end(), prefix_.begin(), prefix_.end());
  if (pending_.size() > kMaxWordBytes) return BadInput("it has a word longer than 4 MiB");
  const std::string joined = std::exchange(pending_, {}).append(text);
  const std::string_view all = joined;
  size_t done = 0;
  while (added_tokens_) {
    ASSIGN_OR_RETURN(const std::optional<Pattern::Match> match, added_tokens_->Find(all, done));
    if (!match) break;
    const bool is_settled = match->begin + kUnsettledBytes < all.size() && match->end < all.size();
    if (!ends_document && !is_settled) break;
    int32_t id = 0;
    if (!absl::SimpleAtoi(match->mark, &id)) return absl::InternalError("an added token has no id");
    RETURN_IF_ERROR(EncodePlain(all.substr(done, match->begin - done), /*is_complete=*/true, ids));
    ids.push_back(id);
    done = match->end;
  }
  RETURN_IF_ERROR(EncodePlain(all.substr(done), ends_document, ids));
  if (ends_document) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
  return absl::OkStatus();
}

absl::Status Tokenizer::EncodePlain(std::string_view raw, bool is_complete, TokenIds& ids) {
  std::string composed;
  if (composes_) {
    ASSIGN_OR_RETURN(composed, Compose(raw));
  }
  const std::string_view text = composes_ ? composed : raw;
  ASSIGN_OR_RETURN(std::vector<std::string_view> words, SplitIntoWords(text));
  if (!is_complete) {
    // How a pattern splits consecutive spaces depends on where they end, which may be up to two
    // words later.
    const auto end_of = [&](std::string_view word) {
      return word.data() + word.size() - text.data();
    };
    while (!words.empty() && end_of(words.back()) + kUnsettledBytes > text.size()) words.pop_back();
    words.resize(words.size() - std::min<size_t>(2, words.size()));
    pending_ = text.substr(words.empty() ? 0 : end_of(words.back()));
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
      for (size_t done = 0; done < part.size();) {
        ASSIGN_OR_RETURN(const std::optional<Pattern::Match> match,
                         splitter.pattern.Find(part, done));
        const size_t gap_end = match ? match->begin : part.size();
        if (splitter.keeps_gaps && gap_end > done)
          words.push_back(part.substr(done, gap_end - done));
        if (match) words.push_back(part.substr(match->begin, match->end - match->begin));
        done = match ? match->end : part.size();
      }
    }
  }
  return words;
}

}  // namespace lockstep
