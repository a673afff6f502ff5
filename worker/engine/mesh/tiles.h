#pragma once

#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

// The data tiles of a step, and the ranks that they are dealt to.
struct DataTiles {
  Communicator* group = nullptr;
  Deal deal;
  std::vector<int64_t> rows;  // Of each tile.
};

// The differentiable all-gather. Each of this rank's tiles gives a block, and gets those of its
// group of `group_size` consecutive tiles (0 for all), joined along dim 0. Blocks have one shape,
// or with `by_rows` their tile's rows as dim 0. Each tile has a loss of its own, so backward sums
// the group's gradients, by the tree. Collective, and of first order only.
std::vector<at::Tensor> GatherTiles(const DataTiles& tiles, int group_size, bool by_rows,
                                    const std::vector<at::Tensor>& blocks);

}  // namespace lockstep
