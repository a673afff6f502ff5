#pragma once

// lockstep::experts is a layer of a mixture of experts, without its router.
//
// `input` is [tokens, width], and `choices` and `weights` are [tokens, choices]. Each token goes
// through the experts that it has chosen, and gets the weighted sum of their results. An expert is
// a linear map `up`, a Gate, and a linear map `down`. The maps of all experts form *stacks* of the
// shape [experts, out, in], or with `is_transposed` [experts, in, out]. With `adds_down_bias`
// false, that bias counts as 0, as it must in all tensor slices but one.
//
// The ranks along the expert axis each hold consecutive experts, and send one another the tokens.
// An expert takes the tokens of one micro-batch at a time, in their order, so the shapes that its
// kernels see do not depend on where it lives.

#include <ATen/core/stack.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/schedule/tree_sum.h"

namespace lockstep {

// The positions of the operator's tensors among its arguments.
enum ExpertsArgument : uint8_t {
  kExpertsInput,
  kExpertsChoices,
  kExpertsWeights,
  kExpertsUp,
  kExpertsUpBias,
  kExpertsDown,
  kExpertsDownBias,
  kExpertsTensors,
};

// The ranks that divide the experts, and what they compute in one round.
struct ExpertPeers {
  int size() const { return group == nullptr ? 1 : group->size(); }
  int rank() const { return group == nullptr ? 0 : group->rank(); }

  // Null if this rank has all experts.
  Communicator* group = nullptr;
  // The number of micro-batches in the step.
  int tiles = 1;
  // Member i has the micro-batch sums[0].begin + i, unless that lies beyond all sums. With several
  // members, a stack that needs a gradient has a further first dim, with a copy for each of these
  // subtrees. The copy's gradient is the tree sum over that subtree.
  std::vector<TileRange> sums = {{0, 1}};
  // Whether this rank has no micro-batch, and runs the graph only to serve the others. It then
  // sends no token, and gets zeros.
  bool is_stand_in = false;
};

// Replaces the operator's arguments by its result. Collective, and so is the backward. It has no
// second derivative.
void RunExperts(const ExpertPeers& peers, torch::jit::Stack& stack);

}  // namespace lockstep
