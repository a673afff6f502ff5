#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "worker/engine/train/inventory.h"

namespace lockstep {

// Writes snapshots of a rank's state, in order and on a thread of its own, while training goes on.
class BackgroundWriter {
 public:
  using Write = std::function<absl::Status(const std::vector<Item>&)>;

  BackgroundWriter() : thread_([this] { Work(); }) {}
  // Finishes the write that is under way, and drops the rest.
  ~BackgroundWriter();

  // Takes a snapshot of the items in host memory, and later calls `write` with it.
  void Add(std::vector<Item> items, Write write);

  // These wait until there is room for another snapshot, or until all are written. Each returns
  // false if `patience` runs out first, and an error if any write has failed. There is room for up
  // to four snapshots within 256 MiB, and always for one.
  absl::StatusOr<bool> AwaitRoom(absl::Duration patience);
  absl::StatusOr<bool> AwaitIdle(absl::Duration patience);

 private:
  struct Copy {
    std::vector<Item> items;
    Write write;
  };

  void Work();
  absl::StatusOr<bool> AwaitAtMost(int64_t copies, absl::Duration patience);

  absl::Mutex mutex_;
  std::deque<Copy> copies_;  // The first is the one that is being written.
  int64_t copy_bytes_ = 1;
  absl::Status failure_;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace lockstep
