#include "common/json.h"

#include <stdexcept>

#include "common/status.h"

namespace lockstep {

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  constexpr int kMaxDepth = 64;
  try {
    Json value = Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
      if (depth > kMaxDepth) throw std::range_error("] nested more than 64 deep");
      return true;
    });
    if (!value.is_object()) return BadInput("expected a JSON object, found ", value.type_name());
    return value;
  } catch (const std::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.kind] text"
    return BadInput("not valid JSON: ", message.substr(message.find("] ") + 2, 300));
  }
}

}  // namespace lockstep
