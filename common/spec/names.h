// The names of teams, tokens and data roots, and paths within those roots.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace lockstep {

// `what` is the start of the error, such as "the team".
absl::Status CheckPlainName(std::string_view what, std::string_view name);

// A job's path of the form root://NAME/BELOW.
struct RootPath {
  std::string root;
  std::string below;
};

// Nothing for the path of a file that is uploaded.
std::optional<RootPath> AsRootPath(std::string_view path);

// OK for such a path too.
absl::Status CheckRootPath(std::string_view path);

}  // namespace lockstep
