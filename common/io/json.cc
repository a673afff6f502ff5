#include "common/io/json.h"

#include <algorithm>

#include "common/status.h"

namespace lockstep {
namespace {

// Whether `value` is nested at most `depth` deep. The parser does not recurse, but copying and
// printing a value do, and could overflow the stack.
bool FitsIn(const Json& value, int depth) {
  const auto fits = [&](const Json& part) { return FitsIn(part, depth - 1); };
  return !value.is_structured() || (depth > 0 && std::all_of(value.begin(), value.end(), fits));
}

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  constexpr int kMaxDepth = 64;
  try {
    Json value = Json::parse(text);
    if (!value.is_object()) return BadInput("expected a JSON object, found ", value.type_name());
    if (!FitsIn(value, kMaxDepth)) return BadInput("the JSON is nested more than 64 deep");
    return value;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.kind] text"
    return BadInput("not valid JSON: ", message.substr(message.find("] ") + 2, 300));
  }
}

}  // namespace lockstep
