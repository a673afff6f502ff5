// Suggestions for a key that a user has mistyped.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// Returns the choice of which `word` is a plausible misspelling or shortening, if there is one.
std::optional<std::string> CloseMatch(std::string_view word, std::span<const std::string> choices);

// Returns the words that complete "did you mean ...?": the close match, or else "one of " and all
// of the choices. `choices` must not be empty.
std::string Nearest(std::string_view word, std::span<const std::string> choices);

}  // namespace lockstep
