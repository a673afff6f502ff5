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

// Writes copies of a rank's state in order, on a thread of its own, while training goes on.
class BackgroundWriter {
 public:
  using Write = std::function<absl::Status(const std::vector<Item>&)>;

  BackgroundWriter() : thread_([this] { Work(); }) {}
  // Finishes the write that is under way, and drops the rest.
  ~BackgroundWriter();

  // Copies the shares into the host's memory, and calls `write` with the copies later.
  void Add(std::vector<Item> items, Write write);

  // Each waits for at most `patience`, says whether the state was reached, and gives the error of
  // any write that failed. There is room if the copies, with one more, would be one or fit in
  // 256 MiB.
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
  std::deque<Copy> copies_;  // With the one that is being written.
  int64_t copy_bytes_ = 1;
  absl::Status failure_;
  bool ending_ = false;
  std::thread thread_;
};

}  // namespace lockstep
