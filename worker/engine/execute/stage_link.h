#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "worker/engine/comm/communicator.h"

namespace lockstep {

// Joins two neighbouring stages. It carries dense tensors with their requires_grad flags, numbers
// and None.
class Link {
 public:
  // Collective. `pair` is the two stages' group, which nothing else uses.
  Link(Communicator& pair, at::Device device);

  // Collective. Sends `values` while it receives `count` of them; either may be none. On a GPU the
  // host waits only for the other's host.
  std::vector<c10::IValue> Exchange(const std::vector<c10::IValue>& values, size_t count);

 private:
  // The list of an all-to-all with `tensor` for the other stage.
  std::vector<at::Tensor> ForOther(const at::Tensor& tensor) const;

  Communicator& pair_;
  at::Device device_;
};

}  // namespace lockstep
