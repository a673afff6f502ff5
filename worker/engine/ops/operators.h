// Our operators for random numbers, autograd and communication in the dispatcher.
//
// - lockstep::fill_random_ fills a tensor from a Distribution.
// - lockstep::dropout is like aten::dropout, or with `by_channel` like aten::feature_dropout.
// - lockstep::watch returns its argument as a new leaf of autograd, for lockstep::grad.
// - lockstep::grad returns the gradient of a number with respect to tensors, and is differentiable.
// - lockstep::gather_tiles is GatherTiles of mesh/tiles.h. In eval mode a micro-batch gets only its
//   own block back.
// - lockstep::gather_rows gives each micro-batch the whole batch's tensor, in eval mode too. Its
//   `dim` and `repeats` are those of a RowPlace.
// - lockstep::total returns a copy of one of the graph's totals.
// - lockstep::move is Apply of mesh/moves.h, for the move that its node holds.
//
// An operator that draws random numbers takes a `place`. From that, each element finds its index in
// the tensor of the whole batch. So an element's random number does not depend on how the work is
// cut.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "worker/engine/kernels/formulas.h"
#include "worker/engine/mesh/moves.h"

namespace lockstep {

// Returns the `place` of a random operator in a step, for the micro-batch with these rows of the
// batch. `site` begins with the operator's random site. For each axis along which the operator's
// tensor is sharded, four numbers follow: the dim, the number of parts, the size of a part, and the
// start of this slice within a part.
std::vector<int64_t> RandomPlace(uint64_t seed, int64_t step, int64_t first_row, int64_t rows,
                                 const std::vector<int64_t>& site);

// For a cut of tokens, `site` has the dim, 0, 0 and the number of the slice. This completes such a
// `place` for the micro-batch's length.
void PlaceTokens(const Slices& slices, std::vector<int64_t>& place);

// RandomPlace takes the rows to be outermost in the operator's tensor. This corrects a `place` for
// a tensor whose rows lie elsewhere; see RowPlace in node.h.
void PlaceRows(int64_t dim, int64_t repeats, int64_t batch_rows, std::vector<int64_t>& place);

struct RandomRows {
  RandomKey key;
  // For each line along the last dim, the index of its first element in the random tensor.
  at::Tensor indices;
};

// Lets a kernel draw what lockstep::dropout would for a tensor that is not cut along its last dim.
RandomRows RandomRowsAt(at::IntArrayRef shape, at::IntArrayRef place);

// Computes lockstep::dropout.
at::Tensor Dropout(const at::Tensor& input, double p, bool train, bool by_channel,
                   at::IntArrayRef place);

}  // namespace lockstep
