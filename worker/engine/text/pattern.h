#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// A regular expression of a tokenizer.json, over valid UTF-8. Not thread-safe.
class Pattern {
 public:
  struct Match {
    size_t begin = 0;
    size_t end = 0;
    std::string_view mark;  // The name of the last (*MARK:name) that it passed.
  };

  static absl::StatusOr<Pattern> Compile(const std::string& expression);
  // An expression that matches `text` alone.
  static std::string Quote(std::string_view text);

  // The first match that is not empty, from the character at `from` on.
  absl::StatusOr<std::optional<Match>> Find(std::string_view text, size_t from) const;

 private:
  struct Compiled;

  std::shared_ptr<Compiled> compiled_;
};

}  // namespace lockstep
