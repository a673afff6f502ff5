#include "common/spelling.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace lockstep {
namespace {

// Counts the letters to insert, delete or replace, and the neighbours to swap.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector edits(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& fewest = edits[i][j] = std::max(i, j);
      if (i == 0 || j == 0) continue;
      fewest = std::min({edits[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1), edits[i - 1][j] + 1,
                         edits[i][j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        fewest = std::min(fewest, edits[i - 2][j - 2] + 1);
    }
  }
  return edits[a.size()][b.size()];
}

// Makes `batchSize`, `batch-size` and `batch_size` equal.
std::string LettersOf(std::string_view word) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(word), {{"_", ""}, {"-", ""}, {" ", ""}});
}

}  // namespace

std::optional<std::string> CloseMatch(std::string_view word, std::span<const std::string> choices) {
  constexpr size_t kMostEdits = 2;
  constexpr size_t kLettersPerEdit = 4;
  const std::string typed = LettersOf(word.substr(0, 100));
  std::optional<std::string> best;
  size_t fewest = kMostEdits + 1;
  for (const std::string& choice : choices) {
    const std::string letters = LettersOf(choice);
    const size_t edits = EditDistance(typed, letters);
    const bool is_typo = edits * kLettersPerEdit <= std::max(typed.size(), letters.size()) ||
                         (edits == 1 && std::ranges::is_permutation(typed, letters));
    // People shorten names, as in `batch` for `batch_size`.
    const bool is_start = typed.size() >= 3 && letters.starts_with(typed);
    const size_t distance = is_start ? std::min(edits, kMostEdits) : edits;
    if ((!is_typo && !is_start) || distance >= fewest) continue;
    best = choice;
    fewest = distance;
  }
  return best;
}

std::string Nearest(std::string_view word, std::span<const std::string> choices) {
  return CloseMatch(word, choices).value_or(absl::StrCat("one of ", absl::StrJoin(choices, ", ")));
}

}  // namespace lockstep
