// Analyses of how values, writes and gradients move through a graph.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Groups the values that may share memory, by the operators' schemas, into alias sets.
//
// A write in place is final if nothing reads an older value of the written set afterwards. Such a
// write might as well be out of place, so its result starts a new set.
class Aliases {
 public:
  explicit Aliases(const Graph& graph);

  // Returns the earliest value of the set that `value` belongs to.
  ValueId Root(ValueId value) const;
  // Lists the nodes that write to the value's set, in order. Final writes are left out.
  const std::vector<int>& Writers(ValueId value) const { return writers_[Root(value)]; }
  // Lists the nodes that make a final write, which is always to their first argument.
  const std::set<int>& final_writers() const { return final_writers_; }

 private:
  std::vector<ValueId> parents_;
  std::set<int> final_writers_;
  std::vector<std::vector<int>> writers_;
};

// For each value, says whether some node writes to its memory in place, by a final write or not.
std::vector<bool> OverwrittenValues(const Graph& graph);

// Whether the node writes to its first argument under no_grad. Its result is that same tensor, so
// the gradient passes the node unchanged.
bool KeepsHistoryUnrecorded(const Node& node);

// Works out which values will require a gradient in training, as the caller visits the graph's
// nodes in order. It errs only towards saying that a value does.
class GradientReach {
 public:
  explicit GradientReach(const Graph& graph);

  // Takes in the next node, and returns whether autograd may record it. The node may also be one
  // that stands in for the graph's, with new values. `shapes` tell integer results from floats, and
  // may be empty.
  bool Visit(const Node& node, const Values& shapes);

  // Whether the value requires a gradient after the nodes that have been visited. A value that had
  // none gains one when a node writes something differentiable to any of its aliases.
  bool Reaches(ValueId value) const;

 private:
  Aliases aliases_;
  int graph_values_;
  std::set<ValueId> reached_;
  std::set<ValueId> reached_sets_;  // Holds the root of each alias set that gained a gradient.
};

// Lists the nodes that are needed to compute `values`, in order, with the writes that affect them.
std::vector<int> Slice(const Graph& graph, const std::vector<ValueId>& values);

// Returns the Slice of `value`, or nothing if that reads a parameter or a buffer that nodes write.
std::optional<std::vector<int>> DataOnlySlice(const Graph& graph, ValueId value);

// What one unit exchanges with the rest of the graph.
struct UnitFlow {
  // The values that it reads from earlier units.
  std::vector<ValueId> inputs;
  // The values that it makes for later units, and the loss if it makes that.
  std::vector<ValueId> outputs;
  // The parameters that it reads, as indices into `Graph::state`.
  std::vector<int> parameters;
  // All else that it reads and does not make: `inputs`, the graph's inputs, and buffers.
  std::vector<ValueId> reads;
};

// What the executor must know of a graph that has its units and its loss.
struct Flow {
  explicit Flow(const Graph& graph);

  // Lists the values that cross the boundary before `unit`: those made earlier that this unit or a
  // later one reads, and the loss if it is made earlier.
  std::vector<ValueId> Crossing(int unit) const;

  ValueId loss;
  std::vector<UnitFlow> units;
  // For each node, lists the results of any node that can be freed once it has run.
  std::vector<std::vector<ValueId>> last_reads;
  // Holds the graph's OverwrittenValues.
  std::vector<bool> is_overwritten;
};

}  // namespace lockstep
