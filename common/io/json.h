#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace lockstep {

using Json = nlohmann::json;

// Parses a JSON object that is nested at most 64 deep. InvalidArgument says where it is wrong.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);

}  // namespace lockstep
