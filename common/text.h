#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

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

// Returns `text`, without its middle if it has more than `max_bytes`. An error names its subject at
// the start, and often its cause or fix at the end.
inline std::string Shortened(std::string_view text, size_t max_bytes) {
  constexpr std::string_view kGap = " [...] ";
  if (text.size() <= max_bytes) return std::string(text);
  const size_t tail = max_bytes / 4;
  return ValidUtf8(std::string(text.substr(0, max_bytes - tail - kGap.size()))
                       .append(kGap)
                       .append(text.substr(text.size() - tail)));
}

// A count with its noun, such as "1 slot" or "2 slots".
inline std::string Counted(int64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

// Joins the first item and as many more as fit in `max_bytes`, and counts the rest, as in
// "a, b, and 3 more". By default, a message with three such lists fits in the status of a gRPC
// call.
inline std::string BoundedList(const std::vector<std::string>& items,
                               std::string_view separator = ", ", size_t max_bytes = 500) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += separator;
    if (i > 0 && text.size() + items[i].size() > max_bytes)
      return text.append("and ").append(std::to_string(items.size() - i)).append(" more");
    text += items[i];
  }
  return text;
}

}  // namespace lockstep
