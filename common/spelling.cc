#include "common/spelling.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace lockstep {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string Nearest(std::string_view word, std::span<const std::string> choices) {
  const std::string typed = absl::AsciiStrToLower(word.substr(0, 100));
  return *std::ranges::min_element(choices, {}, [&](const std::string& choice) {
    // People shorten names, so `batch` is nearer to `batch_size` than to `data`.
    const size_t edits = EditDistance(typed, choice);
    return absl::StartsWith(choice, typed) ? std::min<size_t>(edits, 2) : edits;
  });
}

}  // namespace lockstep
