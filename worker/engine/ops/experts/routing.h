#pragma once

// The operators that count where tokens go. Both take `choices` of the shape [tokens, choices], and
// a `mask` that is 0 for the tokens that do not count. The host waits for the device in both.
//
// - lockstep::note_routing enters one layer's choices in the pass's RoutingLog.
// - lockstep::batch_loads returns how often the tokens of the whole batch have chosen each expert.
//   A balancing loss needs that, for the choices of all layers side by side.

#include <ATen/core/stack.h>

#include <cstdint>
#include <vector>

#include "worker/engine/comm/communicator.h"

namespace lockstep {

// How a pass has routed its tokens. Its numbers are integers, so logs add up in any order.
struct RoutingLog {
  struct Layer {
    // A hash of which tokens of the batch have chosen which experts.
    int64_t fingerprint = 0;
    // The number of tokens that have chosen each expert.
    std::vector<int64_t> loads;
  };

  // Runs lockstep::note_routing for a micro-batch with these rows of the batch.
  void Note(const torch::jit::Stack& arguments, int64_t first_row, int64_t rows);
  // Adds up the logs of all members. Collective.
  void SumOver(Communicator& group);

  std::vector<Layer> layers;
};

// Turns the loads of micro-batches into those of the whole batch, for lockstep::batch_loads.
class BatchLoads {
 public:
  // `group` has the ranks that run the other micro-batches. If each has exactly one, they add up
  // their loads when they reach the operator. Otherwise a pass of its own must count them first,
  // and call EndCounting.
  BatchLoads(Communicator& group, int64_t experts, bool counts_first)
      : group_(group), sums_(experts), phase_(counts_first ? kCounting : kAtOnce) {}

  // Collective.
  void EndCounting();
  // Takes a micro-batch's loads, and returns the batch's. While it counts, that is not final.
  const std::vector<int64_t>& Take(const std::vector<int64_t>& loads);

 private:
  enum Phase : uint8_t { kAtOnce, kCounting, kCounted };

  Communicator& group_;
  std::vector<int64_t> sums_;
  Phase phase_;
};

// Replaces the arguments of lockstep::batch_loads by its result. Without `batch`, the micro-batch
// stands for the whole batch.
void RunBatchLoads(BatchLoads* batch, torch::jit::Stack& stack);

}  // namespace lockstep
