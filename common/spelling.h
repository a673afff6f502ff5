#pragma once

#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// The choice that the fewest edits turn `word` into. `choices` must not be empty.
std::string Nearest(std::string_view word, std::span<const std::string> choices);

}  // namespace lockstep
