#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/io/json.h"

namespace lockstep {

// Reads a config.json of Transformers. A wrong value gives the default and is remembered in
// `status`, so that a reader checks once, at its end. As in Transformers, a null is a wrong
// value; for a key that may be null, ask `Has` first.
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
  void Erase(const std::string& key) { config_.erase(key); }

  // Refuses any other value of a setting, because other values are not implemented.
  void Require(const std::string& key, const Json& only_value);

  void Fail(const std::string& key, std::string_view problem);
  // Takes over the failures of the settings that were read from one of this config's values.
  void TakeFailures(const Settings& part);
  // Whether the key's value was refused. A check that builds on that value can then be left out.
  bool HasFailed(const std::string& key) const { return failed_keys_.contains(key); }
  // Returns InvalidArgument with the first failure of each key, if there are any.
  absl::Status status() const;

  // Lists every key that was asked for.
  const std::set<std::string>& known_keys() const { return known_; }
  // Returns the config, with each Number written as a float, as Transformers' type checks want it.
  const Json& config() const { return config_; }

 private:
  bool IsAbsent(const std::string& key) { return !Has(key) && !IsNull(key); }

  Json config_;
  std::string prefix_;
  std::set<std::string> known_;
  std::set<std::string> failed_keys_;
  std::vector<std::string> failures_;
};

}  // namespace lockstep
