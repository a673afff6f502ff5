#include "display/sources_text.h"

#include <string_view>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "display/table.h"

namespace lockstep {
namespace {

// Escapes backslashes and the control characters of ASCII and Latin-1, on which a terminal acts.
std::string Printable(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {
      absl::StrAppendFormat(&shown, "\\u%04x", next);
      ++i;
    } else if (byte < ' ' || byte == 0x7F || byte == '\\') {
      shown += absl::CHexEscape(text.substr(i, 1));
    } else {
      shown += text[i];
    }
  }
  return shown;
}

}  // namespace

std::string SourcesText(const v1::RunPlan& run) {
  constexpr int kMostExamples = 8;
  if (run.sources().empty()) return "";
  std::vector<Row> rows = {{"  SOURCE", "SAMPLES", "ROWS", "TOKENS", "PADDING", "SHARE"}};
  std::string examples;
  for (int index = 0; index < run.sources_size(); ++index) {
    const v1::SourcePlan& source = run.sources(index);
    rows.push_back({"  " + Printable(source.path()), absl::StrCat(source.samples()),
                    absl::StrCat(source.rows()), absl::StrCat(source.tokens()),
                    absl::StrFormat("%.1f%%", 100 * source.padding()),
                    absl::StrFormat("%.1f%%", 100 * source.share())});
    if (source.example().empty() || index >= kMostExamples) continue;
    absl::StrAppend(&examples, "  the first sample of ", Printable(source.path()), ":\n");
    for (const v1::SourcePlan::Passage& passage : source.example()) {
      absl::StrAppend(&examples, passage.is_target() ? "    target   \"" : "    context  \"",
                      Printable(passage.text()), "\"\n");
    }
  }
  return Table(rows) + examples;
}

}  // namespace lockstep
