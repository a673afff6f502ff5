#include "worker/engine/models/settings.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/status.h"

namespace lockstep {

const Json& Settings::Get(const std::string& key) {
  static const Json kNull;
  known_.insert(key);
  const auto found = config_.find(key);
  return found == config_.end() ? kNull : *found;
}

int64_t Settings::Integer(const std::string& key, int64_t usual, int64_t least, int64_t most) {
  if (IsAbsent(key)) return usual;
  const Json& value = Get(key);
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number == std::floor(number) && number >= static_cast<double>(least) &&
      number <= static_cast<double>(most)) {
    return config_[key] = static_cast<int64_t>(number);
  }
  Fail(key, absl::StrCat("it must be a whole number from ", least, " to ", most));
  return usual;
}

double Settings::Number(const std::string& key, double usual, double least, double most) {
  if (IsAbsent(key)) return usual;
  const Json& value = Get(key);
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number >= least && number <= most) return config_[key] = number;
  Fail(key, absl::StrCat("it must be a number from ", least, " to ", most));
  return usual;
}

bool Settings::Flag(const std::string& key, bool usual) {
  const Json& value = Get(key);
  if (value.is_boolean()) return value;
  if (!IsAbsent(key)) Fail(key, "it must be true or false");
  return usual;
}

std::string Settings::Choice(const std::string& key, const std::vector<std::string>& choices) {
  const Json& value = Get(key);
  if (value.is_string() && std::ranges::count(choices, value.get<std::string>()) > 0) return value;
  if (!IsAbsent(key)) Fail(key, "this release implements " + absl::StrJoin(choices, ", "));
  return choices[0];
}

void Settings::Require(const std::string& key, const Json& only_value) {
  if (Has(key) && Get(key) != only_value) {
    Fail(key, "this release implements only " + only_value.dump());
  }
}

void Settings::Fail(const std::string& key, std::string_view problem) {
  if (!failed_keys_.insert(key).second) return;
  const std::string value = Get(key).dump(-1, ' ', /*ensure_ascii=*/true).substr(0, 200);
  failures_.push_back(
      absl::StrCat(prefix_, key, " is ", IsAbsent(key) ? "not set" : value, "; ", problem));
}

void Settings::TakeFailures(const Settings& part) {
  failures_.insert(failures_.end(), part.failures_.begin(), part.failures_.end());
}

absl::Status Settings::status() const { return ErrorsOf(failures_); }

}  // namespace lockstep
