// The differentiable collectives of tensor and spatial parallelism, called moves.
//
// Along one axis, a value is either *whole*, with one tensor that all ranks hold alike, or
// *spread*, with a tensor for each slice. A rank may hold several slices, and a move takes all of
// them at once, so its result depends on the slices and never on which rank holds them. Every move
// is linear, and its backward is its adjoint move, to any order of derivative.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "common/formats/stripe.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

// The `count` slices along one axis, which the members of `group` divide in consecutive ranges.
struct Slices {
  TileRange Of(int member) const { return PartOf(count, group->size(), member); }
  TileRange own() const { return Of(group->rank()); }
  // The number of tokens that a slice has of each row.
  int64_t TokensOf(int slice) const {
    return PartStart(tokens, count, slice + 1) - PartStart(tokens, count, slice);
  }

  Communicator* group = nullptr;
  int count = 1;
  // The length of the micro-batch's rows, which a Cut with `is_of_tokens` needs.
  int64_t tokens = 0;
};

// How one dim of a tensor is divided into slices. The dim consists of `parts` equal parts, such as
// a fused query, key and value, and slice i takes indices [borders[i], borders[i + 1]) of each
// part.
struct Cut {
  // Makes slices whose lengths differ by at most one index in each part.
  static Cut Evenly(int64_t dim, int64_t size, int slices, int64_t parts = 1);

  int slices() const { return static_cast<int>(borders.size()) - 1; }
  int64_t size() const { return parts * borders.back(); }
  int64_t Length(int slice) const { return parts * (borders[slice + 1] - borders[slice]); }
  // Where a slice lies in the flattened tensor. `inner` is the number of elements in the dims after
  // `dim`.
  Stripe StripeOf(int slice, int64_t inner) const;
  // The same slicing of another dim.
  Cut At(int64_t other_dim) const { return {other_dim, borders, parts, overlap, is_of_tokens}; }

  auto operator<=>(const Cut&) const = default;

  int64_t dim = 0;
  std::vector<int64_t> borders = {};
  int64_t parts = 1;
  // The width of the halo that each slice carries at either end, beyond its Length.
  int64_t overlap = 0;
  // Whether each part is a row of tokens, which the slices divide evenly. The length and the number
  // of the rows may change from step to step, so `borders` and `parts` are only an example.
  bool is_of_tokens = false;
};

struct Move {
  enum Kind : uint8_t {
    kFanOut,  // Gives each slice a copy of a whole value.
    kReduce,  // All-reduce: the tree sum of the slices' terms.
    kSplit,   // Divides a whole value into slices.
    kGather,  // All-gather: joins the slices into a whole value.
    kExtend,  // Halo exchange: appends `cut.overlap` indices of each neighbour to a slice.
    kFold,    // Removes the halos, and adds each to the indices that it was copied from.
    kRecut,   // All-to-all: turns the slices of `cut` into those of `target`, along another dim.
  };

  Move Adjoint() const;

  Kind kind = kFanOut;
  Cut cut = {};
  // Whether the first and the last slice are neighbours. If not, the outer halos hold `fill`.
  bool is_circular = false;
  double fill = 0;
  Cut target = {};
};

// Makes a move on this rank's slices. Collective. A whole value is a list of one tensor. The
// results are contiguous, except that those of kFanOut share their input's memory.
std::vector<at::Tensor> Apply(const Move& move, const Slices& slices,
                              const std::vector<at::Tensor>& inputs);

}  // namespace lockstep
