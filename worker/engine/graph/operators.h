// Our operators in the dispatcher. Those that draw random numbers take a `place`, from which each
// element gets its index in the whole batch's tensor, taking the batch as the outermost dim.
//
//   lockstep::fill_random_     Fills a tensor from a Distribution.
//   lockstep::dropout          As aten::dropout, or with `by_channel` as aten::feature_dropout.
//   lockstep::watch            The same values, as a leaf of which lockstep::grad can be asked.
//   lockstep::grad             The differentiable gradient of a number with respect to tensors.
//   lockstep::gather_tiles     GatherTiles of tiles.h. In eval mode a tile gets only its own block.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace lockstep {

// The `place` of a random operation of a step, for a tile with these rows of the batch. `site` is
// the index of its node before any partition. Then, for each cut of its tensor, follow the dim, the
// number of parts, the size of a part, and the slice's start within it.
std::vector<int64_t> RandomPlace(uint64_t seed, int64_t step, int64_t first_row, int64_t rows,
                                 const std::vector<int64_t>& site);

// lockstep::dropout.
at::Tensor Dropout(const at::Tensor& input, double p, bool train, bool by_channel,
                   at::IntArrayRef place);

}  // namespace lockstep
