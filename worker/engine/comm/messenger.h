#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

namespace c10d {
class Backend;
}  // namespace c10d

namespace lockstep {

class Mailbox;

// Sends point-to-point messages between the members of a Gloo group. Members on the same host use a
// Mailbox where they can, and all others use Gloo.
class Messenger {
 public:
  explicit Messenger(std::shared_ptr<c10d::Backend> gloo);

  // Opens a Mailbox to each member on this host whose memory the kernel lets this process access.
  // All members must call it together. Until then, every message goes through Gloo.
  void OpenMailboxes();

  // Starts the sends and receives of an all-to-all, and returns a function that waits for all of
  // them. The arguments are those of Communicator::AllToAll.
  std::function<void()> Exchange(const std::vector<at::Tensor>& receive,
                                 const std::vector<at::Tensor>& send);

 private:
  std::shared_ptr<c10d::Backend> gloo_;
  int exchanges_ = 0;
  // The mailbox to each member, or null for a member that only Gloo reaches.
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;
};

}  // namespace lockstep
