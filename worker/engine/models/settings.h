#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/io/json.h"

namespace lockstep {

// Reads a config.json of Transformers. A wrong value gives the default and is remembered in
// `status`, so that a reader checks once, at its end. A null counts as an absent key.
class Settings {
 public:
  // Error messages put `prefix` before each key.
  explicit Settings(Json config, std::string prefix = "")
      : config_(std::move(config)), prefix_(std::move(prefix)) {}

  bool Has(const std::string& key) { return !Get(key).is_null(); }
  bool IsNull(const std::string& key) { return !Has(key) && config_.contains(key); }
  const Json& Get(const std::string& key);

  // Each of these three returns `usual` if the key is absent.
  int64_t Integer(const std::string& key, int64_t usual, int64_t least = 1, int64_t most = 1 << 24);
  double Number(const std::string& key, double usual, double least = 0, double most = 1e30);
  bool Flag(const std::string& key, bool usual);
  // The first choice is the default.
  std::string Choice(const std::string& key, const std::vector<std::string>& choices);

  void Replace(const std::string& key, const Json& value) { config_[key] = value; }

  // Refuses any other value of a setting, because other values are not implemented.
  void Require(const std::string& key, const Json& only_value);

  void Fail(const std::string& key, std::string_view problem);
  void Fail(const absl::Status& status) { status_.Update(status); }
  const absl::Status& status() const { return status_; }

  // Lists every key that was asked for.
  const std::set<std::string>& known_keys() const { return known_; }
  // Returns the config, with each Number written as a float, as Transformers' type checks want it.
  const Json& config() const { return config_; }

 private:
  Json config_;
  std::string prefix_;
  std::set<std::string> known_;
  absl::Status status_;
};

}  // namespace lockstep
