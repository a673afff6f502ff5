#pragma once

#include <string>
#include <string_view>

#include "utf8_validity.h"

namespace lockstep {

// `bytes` with "?" in place of all that is not UTF-8, which a proto string cannot carry.
inline std::string ValidUtf8(std::string_view bytes) {
  std::string text(bytes);
  for (size_t at = 0;; text[at] = '?') {
    at += utf8_range::SpanStructurallyValid(std::string_view(text).substr(at));
    if (at == text.size()) return text;
  }
}

}  // namespace lockstep
