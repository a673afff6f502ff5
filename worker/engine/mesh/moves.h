// The differentiable moves along one axis. A value there is whole, with one tensor that all ranks
// hold alike, or spread, with a tensor for each slice. Each move is linear, takes all of the rank's
// slices at once, and has its adjoint as its backward, to any order. Results depend on the slices,
// never on who holds them.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "common/formats/stripe.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/schedule/deal.h"

namespace lockstep {

// The members of a group take consecutive slices.
struct Slices {
  TileRange Of(int member) const { return PartOf(count, group->size(), member); }
  TileRange own() const { return Of(group->rank()); }

  Communicator* group = nullptr;
  int count = 1;
};

// How a dim is sliced. It has `parts` equal parts, such as a fused query, key and value, and slice
// i takes [borders[i], borders[i + 1]) of each.
struct Cut {
  // Into slices that differ by at most one index in each part.
  static Cut Evenly(int64_t dim, int64_t size, int slices, int64_t parts = 1);

  int slices() const { return static_cast<int>(borders.size()) - 1; }
  int64_t size() const { return parts * borders.back(); }
  int64_t Length(int slice) const { return parts * (borders[slice + 1] - borders[slice]); }
  // `inner` is the number of elements in the dims after `dim`.
  Stripe StripeOf(int slice, int64_t inner) const;
  Cut At(int64_t other_dim) const { return {other_dim, borders, parts, overlap}; }

  auto operator<=>(const Cut&) const = default;

  int64_t dim = 0;
  std::vector<int64_t> borders = {};
  int64_t parts = 1;
  // The halo that each slice carries at either end, beyond its Length.
  int64_t overlap = 0;
};

struct Move {
  enum Kind : uint8_t {
    kFanOut,  // Whole to a copy for each slice.
    kReduce,  // A term for each slice to their whole sum, by the tree.
    kSplit,   // Whole to sliced.
    kGather,  // Sliced to whole.
    kExtend,  // Adds `cut.overlap` indices of each neighbour to the ends of each slice.
    kFold,    // Takes those off again, and adds them to where they came from.
  };

  Move Adjoint() const;

  Kind kind = kFanOut;
  Cut cut = {};
  // Whether the first and the last slice are neighbours. If not, the outer halos hold `fill`.
  bool is_circular = false;
  double fill = 0;
};

// Collective. A whole value is a list of one tensor. The results are contiguous, except that those
// of kFanOut share their input's memory.
std::vector<at::Tensor> Apply(const Move& move, const Slices& slices,
                              const std::vector<at::Tensor>& inputs);

}  // namespace lockstep
