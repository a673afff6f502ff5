// Cuts a data tile's graph by tensor slices and spatial slabs, and writes one rank's part of it: an
// ordinary graph with a node for each of the rank's slices, and the moves between them. What a
// slice computes, and in which order, depends on the cut alone.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"
#include "worker/engine/partition/cells.h"

namespace lockstep {

struct ModelCut {
  PerAxis<int> slices = {1, 1};
  int64_t spatial_dim = 2;
  // If set, batch norm is synchronised over groups of this many data tiles; 0 for all.
  std::optional<int> sync_group = {};
};

struct Part {
  // Where an entry of the part's state comes from.
  struct Origin {
    int index = 0;  // In the whole model's state.
    std::optional<Stripe> stripe;
  };

  // Inputs and uncut state keep their ValueIds. It has the same units, and no count.
  Graph graph;
  std::vector<Origin> origins;
  // Meta tensors, by the part's ValueIds.
  Values shapes;
  // What each value of the whole graph has become. Decomposition adds those from `whole_values` on.
  std::map<ValueId, Cells> cells;
  int whole_values = 0;
  // For each node, the index of the model's node that it serves.
  std::vector<int> sites;
  // The slice of each value along the axes on which it is spread, and else -1. Inputs and uncut
  // state have no entry.
  std::map<ValueId, PerAxis<int>> slices;
  // The nodes whose arguments are gathered for want of a rule.
  std::vector<std::string> fallbacks;
};

// `shapes` are the model's for some tile; with two rows or more, the part serves tiles of any size.
// `own` are the rank's slices. InvalidArgument continues a sentence such as "cut.tensor 2 ...".
absl::StatusOr<Part> Partition(const Model& model, Values shapes, const ModelCut& cut,
                               PerAxis<TileRange> own);

}  // namespace lockstep
