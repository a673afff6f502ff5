#include "worker/engine/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text = {};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

using CompiledCode = std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)>;

absl::StatusOr<CompiledCode> CompileForPcre(const std::string& expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  // In Oniguruma, $ matches at the end of every line.
  CompiledCode code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) return BadInput("is not valid: ", ErrorText(error));
  return code;
}

// Returns the escape at the start of `rest`, such as \s, \p{L} or \u00E9.
std::string_view LeadingEscape(std::string_view rest) {
  if (rest.starts_with(R"(\p{)") || rest.starts_with(R"(\P{)") || rest.starts_with(R"(\x{)"))
    return rest.substr(0, std::min(rest.find('}'), rest.size() - 1) + 1);
  return rest.substr(0, rest.starts_with(R"(\u)") ? 6 : rest.starts_with(R"(\x)") ? 4 : 2);
}

// Returns what PCRE2 needs in place of an escape, or nothing if the escape is not implemented.
std::optional<std::string> TranslateEscape(std::string_view escape, bool in_class) {
  const char kind = escape.back() == '\\' ? '\\' : escape[1];
  // PCRE2's \s also matches U+180E.
  if (kind == 's') return R"(\p{White_Space})";
  if (kind == 'S') return R"(\P{White_Space})";
  if (kind == 'u') return absl::StrCat(R"(\x{)", escape.substr(2), "}");
  constexpr std::string_view kWord = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
  if (kind == 'w' && in_class) return std::string(kWord);
  // Outside a class, Oniguruma also counts Latin-1's superscripts and fractions as parts of words.
  if ((kind == 'w' || kind == 'W') && !in_class)
    return absl::StrCat(kind == 'w' ? "[" : "[^", kWord, "²³¹¼½¾]");
  if ((kind == 'p' || kind == 'P') && escape.size() > 3) {
    // For PCRE2, a script's bare name also covers the punctuation that is used with the script.
    const size_t name = escape[3] == '^' ? 4 : 3;
    std::string script = absl::StrCat(escape.substr(0, name), "sc:", escape.substr(name));
    return CompileForPcre(script).ok() ? script : std::string(escape);
  }
  // For Oniguruma, \x80 to \xFF are single bytes.
  const bool is_character =
      kind == 'x' && escape.size() > 2 && (escape[2] == '{' || escape[2] < '8');
  if (is_character || !absl::ascii_isalnum(kind) || absl::StrContains("adDefnrtz", kind))
    return std::string(escape);
  return std::nullopt;
}

// Returns the start of `rest` if it is syntax other than an escape that is not implemented.
std::string_view UnimplementedSyntax(std::string_view rest, bool in_class) {
  if (in_class) return rest.substr(0, rest.starts_with("&&") ? 2 : rest[0] == '[' ? 1 : 0);
  if (rest[0] == '^') return "^";
  if (rest.starts_with("[]") || rest.starts_with("[^]") || rest.starts_with("(*"))
    return rest.substr(0, 3);
  if (rest.starts_with("(?")) {
    const auto opens = [&](std::string_view group) { return rest.starts_with(group); };
    const bool is_same = std::ranges::any_of(std::array{"(?:", "(?i:", "(?=", "(?!", "(?>"}, opens);
    return rest.substr(0, is_same ? 0 : 4);
  }
  // Oniguruma reads {1,3}+ and {3}? as two repetitions, one around the other.
  const size_t close = rest[0] == '{' ? rest.find_first_not_of("0123456789,", 1) : rest.size();
  const std::string_view ending = rest.substr(std::min(close, rest.size()), 2);
  const bool repeats_twice =
      ending == "}+" || (ending == "}?" && !absl::StrContains(rest.substr(0, close), ','));
  return rest.substr(0, repeats_twice ? close + 2 : 0);
}

// Rewrites an expression of Oniguruma as one of PCRE2 that matches the same text.
absl::StatusOr<std::string> TranslateExpression(std::string_view rest) {
  std::string result;
  // A flag at the very start covers all alternatives in both syntaxes.
  if (rest.starts_with("(?i)")) {
    result = rest.substr(0, 4);
    rest.remove_prefix(4);
  }
  for (bool in_class = false; !rest.empty();) {
    if (rest[0] == '\\') {
      const std::string_view escape = LeadingEscape(rest);
      const std::optional<std::string> translated = TranslateEscape(escape, in_class);
      if (!translated) return BadInput("uses ", escape);
      result += *translated;
      rest.remove_prefix(escape.size());
      continue;
    }
    const std::string_view refused = UnimplementedSyntax(rest, in_class);
    if (!refused.empty()) return BadInput("uses ", refused, in_class ? " within a class" : "");
    in_class = in_class ? rest[0] != ']' : rest[0] == '[';
    result += rest[0];
    rest.remove_prefix(1);
  }
  return result;
}

}  // namespace

struct Pattern::Compiled {
  CompiledCode code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

absl::StatusOr<Pattern> Pattern::Compile(const std::string& expression) {
  const absl::StatusOr<std::string> translated = TranslateExpression(expression);
  absl::StatusOr<CompiledCode> code =
      translated.ok() ? CompileForPcre(*translated) : translated.status();
  if (!code.ok()) {
    return BadInput(ValidUtf8(
        absl::StrCat("the pattern ", expression.substr(0, 200), " ", code.status().message())));
  }
  Pattern pattern;
  pattern.compiled_ = std::make_shared<Compiled>();
  pattern.compiled_->code = *std::move(code);
  pcre2_jit_compile(pattern.compiled_->code.get(), PCRE2_JIT_COMPLETE);
  return pattern;
}

std::string Pattern::Quote(std::string_view text) {
  std::string quoted;
  for (const char byte : text) {
    if (absl::ascii_ispunct(byte)) quoted += '\\';
    quoted += byte;
  }
  return quoted;
}

absl::StatusOr<std::optional<Pattern::Match>> Pattern::Find(std::string_view text,
                                                            size_t from) const {
  if (from >= text.size()) return std::nullopt;
  pcre2_match_data* match = compiled_->match.get();
  const int result = pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                 text.size(), from, PCRE2_NO_UTF_CHECK, match, nullptr);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) return BadInput("the tokenizer's pattern failed: ", ErrorText(result));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match);
  return Match{ends[0], ends[1]};
}

}  // namespace lockstep
