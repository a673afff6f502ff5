#include "worker/engine/text/characters.h"

#include <utf8proc.h>

#include <cstdlib>
#include <memory>

#include "common/status.h"

namespace lockstep {
namespace {

bool ContinuesCharacter(char byte) { return (byte & 0xC0) == 0x80; }

const utf8proc_uint8_t* Unsigned(std::string_view text) {
  return reinterpret_cast<const utf8proc_uint8_t*>(text.data());
}

}  // namespace

std::string_view CharacterAt(std::string_view text, size_t begin) {
  size_t end = begin + 1;
  while (end < text.size() && ContinuesCharacter(text[end])) ++end;
  return text.substr(begin, end - begin);
}

std::string_view CharacterBefore(std::string_view text, size_t end) {
  if (end == 0) return {};
  size_t begin = end - 1;
  while (begin > 0 && ContinuesCharacter(text[begin])) --begin;
  return text.substr(begin, end - begin);
}

absl::StatusOr<std::string> Compose(std::string_view text) {
  if (text.empty()) return std::string();
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(Unsigned(text), std::ssize(text), &result,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<void, decltype(&std::free)> owner(result, std::free);
  if (size < 0) return BadInput("cannot normalise the text: ", utf8proc_errmsg(size));
  return std::string(reinterpret_cast<const char*>(result), size);
}

size_t SettledByComposition(std::string_view composed) {
  // Later text can combine only with the last character of class 0 and with the marks after it.
  size_t end = composed.size();
  while (end > 0) {
    const std::string_view last = CharacterBefore(composed, end);
    end -= last.size();
    utf8proc_int32_t code = 0;
    utf8proc_iterate(Unsigned(last), std::ssize(last), &code);
    if (utf8proc_get_property(code)->combining_class == 0) break;
  }
  return end;
}

}  // namespace lockstep
