// Computes values that follow from the inputs alone, ahead of a pass: the totals that a graph
// reads, and the count of its loss.
#pragma once

#include <functional>
#include <vector>

#include "worker/engine/execute/tile.h"
#include "worker/engine/state/rank_layout.h"

namespace lockstep {

// Gives the values with which a graph starts on a micro-batch: its inputs and the buffers.
using BindTile = std::function<Values(const Tile&)>;

// Runs `nodes`, which are the DataOnlySlice of `value`, on one micro-batch, and returns the value.
at::Tensor ComputeFromInputs(const Graph& graph, const std::vector<int>& nodes, ValueId value,
                             Tile tile, const TileContext& context, const BindTile& bind);

// Adds up one total over all micro-batches by the tree sum, so that every rank gets the same bits.
// `parts` are those of this rank's micro-batches, and are undefined for one with no rows. `rows`
// has the size of every micro-batch. Returns the sum in fp64, flattened. Collective; it does not
// wait for a GPU.
at::Tensor SumOverBatch(const RankLayout& layout, const std::vector<int64_t>& rows,
                        const std::vector<at::Tensor>& parts);

}  // namespace lockstep
