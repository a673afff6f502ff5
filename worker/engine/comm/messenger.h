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

// Messages between the members of a Gloo group: through a Mailbox within a host, and else by Gloo.
class Messenger {
 public:
  explicit Messenger(std::shared_ptr<c10d::Backend> gloo);

  // Collective. Finds the members with which the kernel lets this one share a Mailbox.
  void MeetNeighbours();

  // Starts what Communicator::AllToAll does, and returns a function that waits for its end.
  std::function<void()> Exchange(const std::vector<at::Tensor>& receive,
                                 const std::vector<at::Tensor>& send);

 private:
  std::shared_ptr<c10d::Backend> gloo_;
  int exchanges_ = 0;
  // By member; null for those that only Gloo reaches.
  std::vector<std::shared_ptr<Mailbox>> mailboxes_;
};

}  // namespace lockstep
