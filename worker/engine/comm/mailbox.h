#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>

#include "common/io/file.h"

namespace lockstep {

// One end of a link between two processes of a host. Each end posts its tensor's address in memory
// that both have mapped, and the first to wait for the message copies it from process to process.
// No other thread takes part, since beside ranks that fill all cores it would wait milliseconds for
// its turn.
class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  // Of the memory that the two ends share.
  static constexpr int64_t kBytes = 128 << 10;
  // With more messages than this under way in one direction, posting waits for the oldest.
  static constexpr uint64_t kMostUnderWay = 1024;

  // `file` has zeros at `offset`. One end is `side` 0, and the other 1. Waits end after `timeout`.
  Mailbox(const File& file, int64_t offset, int side, std::chrono::milliseconds timeout);
  Mailbox(const Mailbox&) = delete;
  ~Mailbox();

  // Once both ends exist: whether the kernel lets this one read and write the other's memory.
  bool Reaches() const;

  // Messages arrive in order. Each call returns a function that waits for its message, which needs
  // the other end to post but not to wait, and which throws if that end is gone.
  std::function<void()> Send(const at::Tensor& values) { return Post(side_, values); }
  std::function<void()> Receive(const at::Tensor& values) { return Post(1 - side_, values); }

 private:
  struct Shared;
  class Ticket;

  std::function<void()> Post(int sender, const at::Tensor& values);
  bool HasDelivered(int sender, uint64_t count) const;
  // Until `count` messages of `sender` have arrived.
  void Await(int sender, uint64_t count) const;
  // Copies the next message, if both ends have posted it and the other is not at it.
  bool TryToDeliver(int sender) const;
  bool IsOtherThere() const;

  Shared* shared_;
  int side_;
  std::chrono::milliseconds timeout_;
};

}  // namespace lockstep
