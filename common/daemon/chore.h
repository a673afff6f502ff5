#pragma once

#include <cstdint>
#include <functional>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace lockstep {

// Repeats some work on a thread of its own, so that it holds up nothing else. Thread-safe.
class Chore {
 public:
  // `work` runs when the chore is woken, and otherwise `period` after it last ended.
  Chore(absl::Duration period, std::function<void()> work);
  // Waits for work that is under way, and starts no more.
  ~Chore();

  void Wake();

  // Wakes the chore, and waits until it has run once from start to end, or for `timeout`.
  void Await(absl::Duration timeout);

 private:
  absl::Mutex mutex_;
  // How often the chore was woken, and how many of those times it has answered.
  int64_t asked_ = 0;
  int64_t answered_ = 0;
  bool is_stopping_ = false;
  std::jthread thread_;
};

}  // namespace lockstep
