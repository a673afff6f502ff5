#include "common/spec/names.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace lockstep {

absl::Status CheckPlainName(std::string_view what, std::string_view name) {
  constexpr size_t kMaxBytes = 63;
  const auto is_plain = [](char sign) {
    return absl::ascii_isalnum(sign) || std::string_view("._@-").find(sign) != std::string::npos;
  };
  if (!name.empty() && name.size() <= kMaxBytes && std::ranges::all_of(name, is_plain))
    return absl::OkStatus();
  return BadInput(what, " is \"", absl::Utf8SafeCHexEscape(name.substr(0, 2 * kMaxBytes)),
                  "\"; use 1 to ", kMaxBytes, " ASCII letters, digits and characters of ._@-");
}

std::optional<RootPath> AsRootPath(std::string_view path) {
  if (!absl::ConsumePrefix(&path, "root://")) return std::nullopt;
  const std::pair<std::string, std::string> parts = absl::StrSplit(path, absl::MaxSplits('/', 1));
  return RootPath{parts.first, parts.second};
}

absl::Status CheckRootPath(std::string_view path) {
  const std::optional<RootPath> place = AsRootPath(path);
  if (!place) return absl::OkStatus();
  RETURN_IF_ERROR(CheckPlainName("the data root's name", place->root));
  const std::vector<std::string_view> steps = absl::StrSplit(place->below, '/');
  if (place->below.starts_with('/') || std::ranges::count(steps, "..") > 0 ||
      std::ranges::any_of(path, absl::ascii_iscntrl))
    return BadInput(absl::Utf8SafeCHexEscape(path),
                    " must stay within its data root; write it without .. or a second /");
  return absl::OkStatus();
}

}  // namespace lockstep
