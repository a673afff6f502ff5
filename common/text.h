#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "utf8_validity.h"

namespace lockstep {

// Returns `bytes` with "?" in place of each byte that is not valid UTF-8, which a proto string
// cannot carry.
inline std::string ValidUtf8(std::string_view bytes) {
  std::string text(bytes);
  for (size_t at = 0;; text[at] = '?') {
    at += utf8_range::SpanStructurallyValid(std::string_view(text).substr(at));
    if (at == text.size()) return text;
  }
}

// A count with its noun, such as "1 slot" or "2 slots".
inline std::string Counted(int64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

}  // namespace lockstep
