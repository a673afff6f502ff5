#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace lockstep {

// A key-value store for each open attempt, in memory. Thread-safe. Calls for any other attempt
// are Aborted.
class Rendezvous {
 public:
  void Open(const std::string& attempt);
  void Close(const std::string& attempt);

  // ResourceExhausted past 256 MiB written to one attempt's store.
  absl::Status Set(const std::string& attempt, const std::string& key, const std::string& value);
  // NotFound if the key is still unset after `wait`.
  absl::StatusOr<std::string> Get(const std::string& attempt, const std::string& key,
                                  absl::Duration wait);
  // Returns the counter's new value.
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
