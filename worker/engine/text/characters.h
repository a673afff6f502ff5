// Works with the characters of text that is valid UTF-8.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace lockstep {

// These return the character that begins or ends at a byte offset. It is empty if there is none.
std::string_view CharacterAt(std::string_view text, size_t begin);
std::string_view CharacterBefore(std::string_view text, size_t end);

// Normalises text to NFC.
absl::StatusOr<std::string> Compose(std::string_view text);

// Returns the size of the part of NFC text that stays the same when more text is appended and the
// whole is normalised again.
size_t SettledByComposition(std::string_view composed);

}  // namespace lockstep
