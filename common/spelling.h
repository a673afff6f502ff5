#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// Returns the choice that is the fewest edits away from `word`, for a "did you mean" message.
// `choices` must not be empty.
std::string Nearest(std::string_view word, std::span<const std::string> choices);

}  // namespace lockstep
