#include "worker/engine/archive/size_conditions.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"

namespace lockstep {
namespace {

// Numbers are doubles, which hold every size exactly. NaN stands for anything that is not
// understood.
constexpr double kNotUnderstood = std::numeric_limits<double>::quiet_NaN();

struct Infix {
  std::string_view sign;
  int binding;
  double (*apply)(double, double);
};

constexpr int kBindingOfNot = 3;
constexpr int kBindingOfMinus = 7;

// A sign comes before any other that begins it.
const std::vector<Infix> kInfixes = {
    {"or", 1, [](double a, double b) -> double { return a != 0 || b != 0 ? 1 : 0; }},
    {"and", 2, [](double a, double b) -> double { return a != 0 && b != 0 ? 1 : 0; }},
    {"==", 4, [](double a, double b) -> double { return a == b ? 1 : 0; }},
    {"!=", 4, [](double a, double b) -> double { return a != b ? 1 : 0; }},
    {"<=", 4, [](double a, double b) -> double { return a <= b ? 1 : 0; }},
    {">=", 4, [](double a, double b) -> double { return a >= b ? 1 : 0; }},
    {"<", 4, [](double a, double b) -> double { return a < b ? 1 : 0; }},
    {">", 4, [](double a, double b) -> double { return a > b ? 1 : 0; }},
    {"+", 5, [](double a, double b) { return a + b; }},
    {"-", 5, [](double a, double b) { return a - b; }},
    {"**", 8, [](double a, double b) { return std::pow(a, b); }},
    {"*", 6, [](double a, double b) { return a * b; }},
    {"//", 6, [](double a, double b) { return std::floor(a / b); }},
    {"/", 6, [](double a, double b) { return a / b; }},
    {"%", 6, [](double a, double b) { return a - b * std::floor(a / b); }},
};

class ConditionReader {
 public:
  ConditionReader(std::string_view text, const SizeOfInput& size_of)
      : text_(text), size_of_(size_of) {}

  double ReadAll() {
    const double value = Expression(0);
    return absl::StripAsciiWhitespace(text_).empty() ? value : kNotUnderstood;
  }

 private:
  bool Take(std::string_view token) {
    text_ = absl::StripLeadingAsciiWhitespace(text_);
    return absl::ConsumePrefix(&text_, token);
  }

  // Reads as far as the signs bind tighter than `binding`.
  double Expression(int binding) {
    constexpr int kMostDepth = 100;
    if (++depth_ > kMostDepth) return kNotUnderstood;
    double left = Operand();
    while (!std::isnan(left)) {
      text_ = absl::StripLeadingAsciiWhitespace(text_);
      const auto infix = std::ranges::find_if(
          kInfixes, [&](const Infix& one) { return text_.starts_with(one.sign); });
      if (infix == kInfixes.end() || infix->binding <= binding) break;
      Take(infix->sign);
      const double right = Expression(infix->binding);
      left = std::isnan(right) ? right : infix->apply(left, right);
    }
    --depth_;
    return left;
  }

  double Operand() {
    if (Take("-")) return -Expression(kBindingOfMinus);
    if (Take("not ")) {
      const double negated = Expression(kBindingOfNot);
      return std::isnan(negated) ? negated : negated == 0 ? 1 : 0;
    }
    if (Take("(")) return Enclosed(")");
    if (Take("L")) return Size();
    for (const bool is_max : {false, true}) {
      if (!Take(is_max ? "max(" : "min(")) continue;
      const double first = Enclosed(",");
      const double second = Enclosed(")");
      if (std::isnan(first) || std::isnan(second)) return kNotUnderstood;
      return is_max ? std::max(first, second) : std::min(first, second);
    }
    double number = kNotUnderstood;
    text_.remove_prefix(std::from_chars(text_.begin(), text_.end(), number).ptr - text_.begin());
    return number;
  }

  double Enclosed(std::string_view closing) {
    const double value = Expression(0);
    return Take(closing) ? value : kNotUnderstood;
  }

  // Reads the rest of L['batch']['x'].size()[0]. The last key is the input's name.
  double Size() {
    std::string_view name;
    while (Take("['")) {
      name = text_.substr(0, text_.find('\''));
      text_.remove_prefix(name.size());
      if (!Take("']")) return kNotUnderstood;
    }
    const double dim = Take(".size()[") ? Enclosed("]") : kNotUnderstood;
    constexpr double kMostDims = 64;
    if (std::isnan(dim) || dim < 0 || dim > kMostDims) return kNotUnderstood;
    const std::optional<int64_t> size = size_of_(name, static_cast<int64_t>(dim));
    return size ? static_cast<double>(*size) : kNotUnderstood;
  }

  std::string_view text_;
  const SizeOfInput& size_of_;
  int depth_ = 0;
};

}  // namespace

std::optional<bool> MeetsSizeCondition(std::string_view condition, const SizeOfInput& size_of) {
  const double value = ConditionReader(condition, size_of).ReadAll();
  return std::isnan(value) ? std::nullopt : std::optional(value != 0);
}

}  // namespace lockstep
