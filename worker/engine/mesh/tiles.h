#pragma once

#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

// The micro-batches of a step, and the ranks that run them.
struct DataTiles {
  Communicator* group = nullptr;
  Deal deal;
  std::vector<int64_t> rows;  // The size of each micro-batch.
};

// A differentiable all-gather over micro-batches. Collective.
//
// `blocks` has a tensor for each of this rank's micro-batches. For each, the result joins along dim
// 0 the blocks of its group of `group_size` consecutive micro-batches; 0 makes one group of all.
// The blocks have one shape or, with `by_rows`, their micro-batch's size as dim 0. Each micro-batch
// has a loss of its own, so backward is the tree sum of the group's gradients. There is no second
// derivative.
std::vector<at::Tensor> GatherTiles(const DataTiles& tiles, int group_size, bool by_rows,
                                    const std::vector<at::Tensor>& blocks);

}  // namespace lockstep
