#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace lockstep {

// The key-value stores through which the ranks of an attempt find one another. Each open attempt
// has one, in memory. Calls for any other attempt return Aborted. Thread-safe.
class Rendezvous {
 public:
  void Open(const std::string& attempt);
  void Close(const std::string& attempt);

  // Returns ResourceExhausted once more than 256 MiB were written to the attempt's store.
  absl::Status Set(const std::string& attempt, const std::string& key, const std::string& value);
  // Blocks until the key is set. Returns NotFound if it is still unset after `wait`.
  absl::StatusOr<std::string> Get(const std::string& attempt, const std::string& key,
                                  absl::Duration wait);
  // Adds to a counter that starts at 0, and returns its new value in decimal.
  absl::StatusOr<std::string> Add(const std::string& attempt, const std::string& key,
                                  int64_t amount);

 private:
  struct Store {
    std::map<std::string, std::string> values;
    size_t bytes_written = 0;
  };

  absl::StatusOr<Store*> Find(const std::string& attempt);
  absl::Status Put(Store& store, const std::string& key, const std::string& value);

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<std::string, Store> stores_;
};

}  // namespace lockstep
