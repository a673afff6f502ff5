// Partitions a micro-batch's graph into tensor slices and spatial slabs, and writes one rank's
// part. The part is an ordinary graph, with a node for each of the rank's slices and with moves
// between them. What a slice computes, and in which order, depends on the job's cut alone.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/engine/models/model.h"
#include "worker/engine/partition/cells.h"

namespace lockstep {

// The fields of the job that decide how a micro-batch's graph is partitioned.
struct ModelCut {
  // The numbers of tensor slices and of spatial slabs.
  PerAxis<int> slices = {1, 1};
  // The dim of the first input that the slabs divide.
  int64_t spatial_dim = 2;
  // If set, batch norm is synchronised over groups of this many micro-batches, or over all if 0.
  std::optional<int> sync_group = {};
  // Whether the slabs are context slices. They then divide the first input's rows of tokens, of any
  // length, and `spatial_dim` has no effect.
  bool is_of_tokens = false;
};

// A rank's place along the expert axis.
struct ExpertPlace {
  int ranks = 1;
  int coordinate = 0;
};

// One rank's part of a model.
struct Part {
  // Says where an entry of the part's state comes from.
  struct Origin {
    // The index of the tensor in the whole model's state.
    int index = 0;
    // The elements of that tensor that the entry holds, if it does not hold all.
    std::optional<Stripe> stripe;
    // For a stack, the number of the first expert that the entry holds.
    int64_t first_expert = 0;
  };

  // Has the model's units, but no count, totals or named outputs. The inputs, and the state that is
  // not sharded, keep their ValueIds.
  Graph graph;
  // Holds one origin for each entry of `graph.state`.
  std::vector<Origin> origins;
  // Holds the part's values as meta tensors.
  Values shapes;
  // Says what each value of the whole graph has become. The keys from `whole_values` on are the
  // intermediate values of decompositions.
  std::map<ValueId, Cells> cells;
  int whole_values = 0;
  // For each node of the part, holds the index of the model's node that it serves.
  std::vector<int> model_nodes;
  // Gives each value's slice along the axes on which it is spread, and -1 along the others. The
  // inputs, and the state that is not sharded, have no entry.
  std::map<ValueId, PerAxis<int>> slices;
  // Describes the nodes whose arguments are all-gathered because no rule covers their sharding.
  std::vector<std::string> fallbacks;
  // As ModelCut::is_of_tokens, if there are several slabs.
  bool cuts_tokens = false;
  // The number of attention heads that the context slices cannot divide evenly, or 0.
  int64_t uneven_heads = 0;
};

// Writes the part of the rank that holds the slices `own`. `shapes` come from Model::ShapesFor, and
// may be empty if nothing is cut. If they are for two rows or more, the part serves micro-batches
// of any size.
//   InvalidArgument: the cut cannot work. The message continues a sentence such as "cut.tensor 2".
absl::StatusOr<Part> Partition(const Model& model, Values shapes, const ModelCut& cut,
                               PerAxis<TileRange> own, ExpertPlace experts = {});

}  // namespace lockstep
