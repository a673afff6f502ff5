#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace lockstep {

// A key-value store that all ranks can reach, and through which they connect. Its functions throw
// on failure.
struct SharedKeys {
  std::function<void(const std::string& key, const std::string& value)> set;
  // Waits briefly for the key, and returns nothing if it is still unset.
  std::function<std::optional<std::string>(const std::string& key)> get;
  // Atomically adds to the number under the key, which starts at 0, and returns the result.
  std::function<int64_t(const std::string& key, int64_t amount)> add;
  // Returns without waiting whether the key is set. If this is null, `get` is used in its place.
  std::function<bool(const std::string& key)> has = nullptr;
};

}  // namespace lockstep
