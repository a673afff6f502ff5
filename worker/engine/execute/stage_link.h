#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "worker/engine/comm/communicator.h"

namespace lockstep {

// The connection between two neighbouring pipeline stages. It carries dense tensors with their
// requires_grad flags, numbers and None.
class StageLink {
 public:
  // Collective. `pair` is a group of the two ranks, which nothing else may use.
  StageLink(Communicator& pair, at::Device device);

  // Collective. Sends `values` and receives `count` values at once; either side may be empty. On a
  // GPU the host waits for the other rank's host, but for neither device.
  std::vector<c10::IValue> Exchange(const std::vector<c10::IValue>& values, size_t count);

 private:
  // An all-to-all's list in which the other rank's place holds `tensor`.
  std::vector<at::Tensor> ForOther(const at::Tensor& tensor) const;

  Communicator& pair_;
  at::Device device_;
};

}  // namespace lockstep
