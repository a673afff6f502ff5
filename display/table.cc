#include "display/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"

namespace lockstep {
namespace {

size_t Characters(const std::string& utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string Table(const std::vector<Row>& rows) {
  std::vector<std::string> lines(rows.size());
  for (size_t column = 0; column < rows[0].size(); ++column) {
    size_t width = 0;
    for (size_t i = 1; i < rows.size(); ++i) width = std::max(width, Characters(rows[i][column]));
    if (width == 0 && rows.size() > 1) continue;
    width = std::max(width, Characters(rows[0][column]));
    for (size_t i = 0; i < rows.size(); ++i) {
      lines[i] += rows[i][column] + std::string(width + 2 - Characters(rows[i][column]), ' ');
    }
  }
  for (std::string& line : lines) absl::StripTrailingAsciiWhitespace(&line);
  return absl::StrJoin(lines, "\n") + "\n";
}

}  // namespace lockstep
