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

// A byte-level BPE tokenizer.json. Each document gets the ids of the tokenizers library's `encode`,
// without truncation or padding, however it is cut into passages.
class Tokenizer {
 public:
  // InvalidArgument names the part that is not implemented.
  static absl::StatusOr<Tokenizer> Read(const Json& file);

  // Appends the ids that the rest of the document cannot change. `text` is whole UTF-8 characters.
  absl::Status Encode(std::string_view text, bool ends_document, TokenIds& ids);

 private:
  struct Splitter {
    Pattern pattern;
    bool keeps_gaps = true;
  };

  explicit Tokenizer(Merges merges) : merges_(std::move(merges)) {}

  absl::Status ReadAddedTokens(const Json& tokens);
  absl::Status ReadNormalizer(const Json& step);
  absl::Status ReadPreTokenizer(const Json& step);
  absl::Status ReadPostProcessor(const Json& step);

  // Encodes text with no added token in it. Unless it is complete, its end goes back to `pending_`.
  absl::Status EncodePlain(std::string_view raw, bool is_complete, TokenIds& ids);
  absl::StatusOr<std::vector<std::string_view>> SplitIntoWords(std::string_view text) const;

  Merges merges_;
  std::optional<Pattern> added_tokens_;
  bool composes_ = false;
  std::vector<Splitter> splitters_;
  bool is_byte_level_ = false;
  TokenIds prefix_;
  TokenIds suffix_;

  bool in_document_ = false;
  std::string pending_;
};

}  // namespace lockstep
