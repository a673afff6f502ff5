#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_replace.h"

namespace lockstep {

// For the content of an element, or an attribute in double quotes.
inline std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(text,
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

}  // namespace lockstep
