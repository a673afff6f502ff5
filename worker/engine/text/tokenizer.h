#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/io/json.h"
#include "worker/engine/text/added_tokens.h"
#include "worker/engine/text/merges.h"
#include "worker/engine/text/pattern.h"

namespace lockstep {

// Implements a byte-level BPE tokenizer.json. A document gets the ids that `encode` of the
// tokenizers library gives without truncation or padding, however it is divided into passages. Not
// thread-safe.
class Tokenizer {
 public:
  // `file` is the parsed tokenizer.json. If it is damaged or uses a feature that is not
  // implemented, InvalidArgument says so. With `splits_special_tokens`, the content of a special
  // token is encoded as ordinary text.
  static absl::StatusOr<Tokenizer> Read(const Json& file, bool splits_special_tokens = false);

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

  Tokenizer() = default;

  // Reads the added tokens, which needs the normalizer to have been read.
  absl::Status ReadAddedTokens(const Json& file, bool splits_special_tokens);
  absl::Status ReadNormalizer(const Json& step);
  absl::Status ReadPreTokenizer(const Json& step);
  absl::Status ReadPostProcessor(const Json& step);

  // The text between the raw tokens passes through these two in turn. Unless `is_complete`, more of
  // that text may follow, so each holds back what it cannot yet decide.
  absl::Status NormaliseAndEncode(std::string_view text, bool is_complete, TokenIds& ids);
  absl::Status EncodeWords(std::string_view passage, bool is_complete, TokenIds& ids);
  absl::StatusOr<std::vector<std::string_view>> SplitIntoWords(std::string_view text) const;

  Merges merges_;
  // The added tokens that are found before the text is normalised, and those that are found after.
  AddedTokenFinder raw_tokens_;
  AddedTokenFinder normalised_tokens_;
  // Whether text is normalised to NFC.
  bool composes_ = false;
  std::vector<Splitter> splitters_;
  bool is_byte_level_ = false;
  // The tokens that the post-processor puts before and after each document.
  TokenIds prefix_;
  TokenIds suffix_;

  bool in_document_ = false;
  // The text that the two steps above hold back.
  std::string held_marks_;
  std::string held_words_;
};

}  // namespace lockstep
