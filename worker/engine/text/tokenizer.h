#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "worker/engine/text/merges.h"
#include "worker/engine/text/pattern.h"

namespace lockstep {

// Implements a byte-level BPE tokenizer.json. A document gets the ids that `encode` of the
// tokenizers library gives without truncation or padding, however it is divided into passages. Not
// thread-safe.
class Tokenizer {
 public:
  // `file` is the parsed tokenizer.json. If it is damaged or uses a feature that is not
  // implemented, InvalidArgument says so.
  static absl::StatusOr<Tokenizer> Read(const Json& file);

  // Encodes the next passage of a document, which must consist of whole UTF-8 characters. It
  // appends to `ids` only the tokens that later text cannot change, and holds back the rest of the
  // text for the next call. With `ends_document`, it holds nothing back.
  absl::Status Encode(std::string_view text, bool ends_document, TokenIds& ids);

 private:
  // One step of the pre-tokenizer. Each match becomes a word.
  struct Splitter {
    Pattern pattern;
    // Whether the text between two matches becomes a word too, or is dropped.
    bool keeps_gaps = true;
  };

  explicit Tokenizer(Merges merges) : merges_(std::move(merges)) {}

  absl::Status ReadAddedTokens(const Json& tokens);
  absl::Status ReadNormalizer(const Json& step);
  absl::Status ReadPreTokenizer(const Json& step);
  absl::Status ReadPostProcessor(const Json& step);

  // Encodes text that contains no added token. Unless `is_complete`, more text may follow, so the
  // last words are held back in `pending_`.
  absl::Status EncodePlain(std::string_view raw, bool is_complete, TokenIds& ids);
  absl::StatusOr<std::vector<std::string_view>> SplitIntoWords(std::string_view text) const;

  Merges merges_;
  std::optional<Pattern> added_tokens_;
  // Whether text is normalised to NFC.
  bool composes_ = false;
  std::vector<Splitter> splitters_;
  bool is_byte_level_ = false;
  // The tokens that the post-processor puts before and after each document.
  TokenIds prefix_;
  TokenIds suffix_;

  bool in_document_ = false;
  std::string pending_;
};

}  // namespace lockstep
