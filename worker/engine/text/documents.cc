#include "worker/engine/text/documents.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/errors.h"
#include "common/io/json.h"
#include "common/status.h"
#include "utf8_validity.h"

namespace lockstep {
namespace {

constexpr size_t kMaxLineBytes = 64 << 20;
constexpr size_t kMaxCharacterBytes = 4;
constexpr size_t kMostWrongLines = 10;

std::string WithLineFeeds(std::string_view text) {
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

absl::StatusOr<std::string> DocumentIn(std::string_view line, const std::string& field) {
  ASSIGN_OR_RETURN(Json object, ParseJsonObject(line));
  const auto text = object.find(field);
  if (text != object.end() && text->is_string()) return std::move(text->get_ref<std::string&>());
  if (object.contains("messages")) {
    return BadInput("it holds a chat; turn the file into data.tensors with lockstep.write_chat");
  }
  std::vector<std::string> found;
  for (const auto& [key, value] : object.items())
    found.push_back(absl::StrCat("\"", key, "\" (", value.type_name(), ")"));
  constexpr size_t kMostBytesOfKeys = 200;
  return BadInput("it has no string under the key \"", field, "\", only ",
                  found.empty() ? "{}" : BoundedList(found, ", ", kMostBytesOfKeys),
                  "; name the right key in `field`");
}

}  // namespace

absl::Status ReadPlainText(const Readable& file, PassageSink sink) {
  std::string pending;
  int64_t line = 1;
  bool at_start = true;
  const auto flush = [&](bool is_last) -> absl::Status {
    size_t usable = utf8_range::SpanStructurallyValid(pending);
    const size_t zero = pending.find('\0');
    if (zero < usable || pending.size() - usable >= (is_last ? 1 : kMaxCharacterBytes)) {
      const std::string valid = WithLineFeeds({pending.data(), std::min(zero, usable)});
      return BadInput("line ", line + std::ranges::count(valid, '\n'),
                      zero < usable ? ": this is not UTF-8 text, or it has a NUL character; save "
                                      "the file as UTF-8, without NULs"
                                    : ": this is not UTF-8 text; save the file as UTF-8");
    }
    // A CR at the end waits for the next read, which may begin with the LF of a CRLF.
    if (!is_last && usable > 0 && pending[usable - 1] == '\r') --usable;
    std::string_view raw = std::string_view(pending).substr(0, usable);
    if (usable > 0 && std::exchange(at_start, false)) raw = absl::StripPrefix(raw, "\xEF\xBB\xBF");
    const std::string text = WithLineFeeds(raw);
    line += std::ranges::count(text, '\n');
    pending.erase(0, usable);
    return sink(text, is_last);
  };
  RETURN_IF_ERROR(file.StreamAll([&](std::string_view bytes) {
    pending += bytes;
    return flush(false);
  }));
  return flush(true);
}

absl::Status ReadJsonLines(const Readable& file, const std::string& field, PassageSink sink) {
  std::string line;
  int64_t number = 1;
  Errors errors;
  // After a wrong line, the reading goes on only to list the others.
  const auto finish_line = [&]() -> absl::Status {
    const std::string place = absl::StrCat("line ", number++);
    if (absl::StripAsciiWhitespace(line).empty()) return absl::OkStatus();
    const absl::StatusOr<std::string> document = Within(place, DocumentIn(line, field));
    errors.Check(document.status());
    if (errors.messages().empty()) return Within(place, sink(*document, /*ends_document=*/true));
    if (errors.messages().size() < kMostWrongLines) return absl::OkStatus();
    return BadInput("the lines after ", place, " were not read");
  };
  const absl::Status read =
      ReadPlainText(file, [&](std::string_view text, bool is_last) -> absl::Status {
        while (true) {
          const size_t end = text.find('\n');
          line += text.substr(0, end);
          if (line.size() > kMaxLineBytes)
            return BadInput("line ", number, " is longer than 64 MiB");
          if (end == std::string_view::npos && !is_last) return absl::OkStatus();
          RETURN_IF_ERROR(finish_line());
          if (end == std::string_view::npos) return absl::OkStatus();
          line.clear();
          text.remove_prefix(end + 1);
        }
      });
  if (errors.messages().empty()) return read;
  errors.Check(read);
  return errors.status();
}

}  // namespace lockstep
