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
    std::string_view mark;  // The name of the last (*MARK:name) that the match passed.
  };

  static absl::StatusOr<Pattern> Compile(const std::string& expression);
  // Returns an expression that matches `text` literally.
  static std::string Quote(std::string_view text);

  // Finds the first match that is not empty, starting at the byte offset `from`, which must be the
  // start of a character.
  absl::StatusOr<std::optional<Match>> Find(std::string_view text, size_t from) const;

 private:
  struct Compiled;

  std::shared_ptr<Compiled> compiled_;
};

}  // namespace lockstep
