#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

#include "common/io/file.h"

namespace lockstep {

// One end of a link between two processes on the same host. For each message, both ends post the
// address of their tensor in shared memory. The first end to wait for the message then copies it
// directly from one process to the other. There is no background thread, because ranks keep all
// cores busy and such a thread would wait milliseconds to be scheduled.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  // The size of the memory that the two ends share.
  static constexpr int64_t kBytes = 128 << 10;
  // If this many messages are under way in one direction, posting another waits for the oldest.
  static constexpr uint64_t kMostUnderWay = 1024;

  // Maps kBytes of `file` from `offset` on, which must start as zeros. One end has `side` 0, and
  // the other 1. A wait that makes no progress for `timeout` throws.
  Mailbox(const File& file, int64_t offset, int side, std::chrono::milliseconds timeout);
  Mailbox(const Mailbox&) = delete;
  ~Mailbox();

  // Whether the kernel lets this process read and write the other's memory. Call it only once both
  // ends exist.
  bool CanAccessPeer() const;

  // Each call posts a message and returns a function that waits for it. Messages arrive in order.
  // The wait needs the other end to have posted the message, but not to wait for it too. It throws
  // if the other end is gone.
  std::function<void()> Send(const at::Tensor& values) { return Post(side_, values); }
  std::function<void()> Receive(const at::Tensor& values) { return Post(1 - side_, values); }

 private:
  struct Shared;
  class PendingMessage;

  std::function<void()> Post(int sender, const at::Tensor& values);
  bool HasDelivered(int sender, uint64_t count) const;
  // Blocks until `count` messages from the side `sender` have arrived.
  void Await(int sender, uint64_t count) const;
  // Copies the next message from the side `sender`, if both ends have posted it and the other end
  // is not copying. Returns whether it did.
  bool TryToDeliver(int sender) const;
  bool IsPeerAlive() const;

  Shared* shared_;
  int side_;
  std::chrono::milliseconds timeout_;
};

}  // namespace lockstep
