#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "worker/engine/comm/communicator.h"

namespace lockstep {

// One direction between two neighbouring stages. It carries dense tensors with their
// requires_grad flags, numbers and None.
class Link {
 public:
  // `pair` is the two stages' group, which nothing else uses.
  Link(Communicator& pair, at::Device device) : pair_(pair), device_(device) {}

  // Returns once the message before this one has been taken.
  void Send(const std::vector<c10::IValue>& values);
  std::vector<c10::IValue> Receive(size_t count);
  // Waits until all that was sent has been taken.
  void Flush();

 private:
  Transfer Pass(const at::Tensor& tensor, bool is_outgoing);

  Communicator& pair_;
  at::Device device_;
  std::vector<Transfer> sending_;
};

}  // namespace lockstep
