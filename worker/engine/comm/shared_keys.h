#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace lockstep {

// A key-value store that all ranks reach. Failures throw.
struct SharedKeys {
  std::function<void(const std::string& key, const std::string& value)> set;
  // Waits a moment for the key, and gives nothing if it is still unset.
  std::function<std::optional<std::string>(const std::string& key)> get;
  std::function<int64_t(const std::string& key, int64_t amount)> add;
  // Says at once whether the key is set. Without it, `get` is asked.
  std::function<bool(const std::string& key)> has = nullptr;
};

}  // namespace lockstep
