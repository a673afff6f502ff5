// Lists in messages, which stay short enough to be sent however much there is to list.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace lockstep {

// Joins the first item and as many more as fit in `max_bytes`, and counts the rest, as in
// "a, b, and 3 more".
inline std::string BoundedList(const std::vector<std::string>& items,
                               std::string_view separator = ", ", size_t max_bytes = 400) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += separator;
    if (i > 0 && text.size() + items[i].size() > max_bytes)
      return absl::StrCat(text, "and ", items.size() - i, " more");
    text += items[i];
  }
  return text;
}

// Puts each item on an indented line of its own.
inline std::string BoundedLines(const std::vector<std::string>& items) {
  constexpr size_t kMaxBytes = 2000;
  return "\n  " + BoundedList(items, "\n  ", kMaxBytes);
}

// Returns an InvalidArgument error that lists the faults, or OK if there are none.
inline absl::Status RefuseFaults(const std::vector<std::string>& faults) {
  if (faults.empty()) return absl::OkStatus();
  if (faults.size() == 1) return BadInput(faults[0]);
  return BadInput(faults.size(), " things are wrong:", BoundedLines(faults));
}

}  // namespace lockstep
