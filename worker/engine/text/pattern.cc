#include "worker/engine/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/status.h"

namespace lockstep {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text = {};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

struct Pattern::Compiled {
  std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code{nullptr, pcre2_code_free};
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
};

absl::StatusOr<Pattern> Pattern::Compile(const std::string& expression) {
  // PCRE2's \s also matches U+180E, while that of the tokenizers library does not.
  const std::string exact = absl::StrReplaceAll(
      expression,
      {{R"(\\)", R"(\\)"}, {R"(\s)", R"(\p{White_Space})"}, {R"(\S)", R"(\P{White_Space})"}});
  Pattern pattern;
  pattern.compiled_ = std::make_shared<Compiled>();
  int error = 0;
  PCRE2_SIZE offset = 0;
  pattern.compiled_->code.reset(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(exact.data()), exact.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr));
  if (!pattern.compiled_->code) {
    return BadInput("the pattern ", expression.substr(0, 200), " is not valid: ", ErrorText(error));
  }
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
  const int result =
      pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
                  from, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match, nullptr);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) return BadInput("the tokenizer's pattern failed: ", ErrorText(result));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match);
  const auto* mark = reinterpret_cast<const char*>(pcre2_get_mark(match));
  return Match{ends[0], ends[1], mark == nullptr ? "" : mark};
}

}  // namespace lockstep
