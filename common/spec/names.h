// The names of teams, tokens and data roots, and paths within those roots.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace lockstep {

// Checks that `name` has 1 to 63 ASCII letters, digits and characters of "._@-". The error starts
// with `what`, such as "the team".
absl::Status CheckPlainName(std::string_view what, std::string_view name);

// A job's path of the form root://NAME/BELOW.
struct RootPath {
  std::string root;
  std::string below;
};

// Splits a path in a data root. Returns nothing for any other path, which names a file to upload.
std::optional<RootPath> AsRootPath(std::string_view path);

// Checks that a root:// path names a valid root and stays within it. Any other path is OK.
absl::Status CheckRootPath(std::string_view path);

}  // namespace lockstep
