// Decides whether a graph gives the whole batch's result on any number of micro-batches, and what
// must change in it so that it does.
//
// The analysis gives each value a RowRole, node by node. A step's loss is the mean of the
// micro-batches' losses, weighted by their rows, so the loss must be kTerm or kCommon. Its gradient
// is then the whole batch's too, because an operator's rule covers its backward as well.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "worker/engine/graph/recorded_shapes.h"
#include "worker/engine/rows/role.h"

namespace lockstep {

// A node that adds up or averages over the rows.
struct RowReduction {
  enum Form : uint8_t {
    kSum,
    kMean,
    kMeanOfSelection,  // A mean over the entries that the node `selection` has picked.
    kMeanOfTargets,    // A class loss, which divides by the number of its targets.
  };

  Form form = kSum;
  int selection = -1;
  // Whether the result follows from the inputs alone, and so becomes one of the graph's totals.
  // Otherwise it becomes a kTerm.
  bool is_total = false;
};

// The keys and the members are indices of nodes.
struct RowPlan {
  // If set, this says why the loss cannot be made the whole batch's, and the graph must stay as it
  // is.
  std::string obstacle;
  // Says what depends on the cut although the loss adds up.
  std::string remark;

  std::vector<RowRole> roles;  // By ValueId.
  std::map<int, RowReduction> reductions;
  // The mask of each selection whose number of entries follows from the inputs alone.
  std::map<int, ValueId> masks;
  // The nodes that compute with a size, as sum / len(x) does, and so need the whole batch's.
  std::set<int> use_sizes;
  // The nodes that run on the rows of all micro-batches.
  std::set<int> whole;
  // The assertions that would compare a size of the whole batch with one of a micro-batch.
  std::set<int> dropped;
  // The Node::rows of random operators and batch norms.
  std::map<int, RowPlace> places;
};

// If `may_gather`, a node that relates rows joins RowPlan::whole and is no obstacle. The first
// input must have two rows or more in `shapes`.
RowPlan AnalyseRows(const Graph& graph, const RecordedShapes& shapes, bool may_gather);

// Whether the graph was traced for one number of rows only.
bool HasFixedBatch(const Graph& graph, const RecordedShapes& shapes);

}  // namespace lockstep
