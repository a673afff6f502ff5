#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// A regular expression of a tokenizer.json. It matches only text that is valid UTF-8, which the
// caller must ensure. Not thread-safe.
class Pattern {
 public:
  struct Match {
    size_t begin = 0;
    size_t end = 0;
  };

  // `expression` is in the syntax of Oniguruma, which the tokenizers library uses. What would mean
  // something else here is refused, and so is what looks at the text before a match.
  static absl::StatusOr<Pattern> Compile(const std::string& expression);
  // Returns an expression that matches `text` literally.
  static std::string Quote(std::string_view text);

  // Finds the first match, which may be empty, from the byte offset `from` on. That offset must be
  // the start of a character.
  absl::StatusOr<std::optional<Match>> Find(std::string_view text, size_t from) const;

 private:
  struct Compiled;

  std::shared_ptr<Compiled> compiled_;
};

}  // namespace lockstep
