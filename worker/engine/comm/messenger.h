#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

namespace c10d {
class Backend;
}  // namespace c10d

namespace lockstep {

// Messages between the members of a Gloo group. Of a large one within a host, Gloo carries only the
// address and a receipt, and the receiver copies it out of the sender's memory. That is one copy in
// place of TCP's two, while deaths and timeouts show as for any other.
class Messenger {
 public:
  explicit Messenger(std::shared_ptr<c10d::Backend> gloo);

  // Collective. Finds the members whose memory the kernel lets this one read.
  void MeetNeighbours();

  // Starts what Communicator::AllToAll does, and returns a function that waits for its end.
  std::function<void()> Exchange(const std::vector<at::Tensor>& receive,
                                 const std::vector<at::Tensor>& send);

 private:
  std::shared_ptr<c10d::Backend> gloo_;
  int exchanges_ = 0;
  // By member: its process if this one can read that, or else 0; and whether it can read this one.
  std::vector<int> sources_;
  std::vector<bool> readers_;
};

}  // namespace lockstep
