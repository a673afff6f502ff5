// How values move through a graph.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace lockstep {

// Values that may share memory, by the operators' schemas, form an alias set. A write after which
// nothing reads the set's older values is final: it might as well be out of place, so its result
// starts a new set.
class Aliases {
 public:
  explicit Aliases(const Graph& graph);

  // The set's earliest value.
  ValueId Root(ValueId value) const;
  // The nodes whose writes to the value's set are not final, in order.
  const std::vector<int>& Writers(ValueId value) const { return writers_[Root(value)]; }
  // The nodes that make a final write to their first argument.
  const std::set<int>& final_writers() const { return final_writers_; }

 private:
  std::vector<ValueId> parents_;
  std::set<int> final_writers_;
  std::vector<std::vector<int>> writers_;
};

// The nodes that `values` need, with the writes that reach them, in order.
std::vector<int> Slice(const Graph& graph, const std::vector<ValueId>& values);

// The nodes that compute `value`, in order; nothing if they need a parameter or a written buffer.
std::optional<std::vector<int>> DataOnlySlice(const Graph& graph, ValueId value);

struct UnitFlow {
  // From earlier units.
  std::vector<ValueId> inputs;
  // For later units, and the loss.
  std::vector<ValueId> outputs;
  // Indices into `Graph::state`.
  std::vector<int> parameters;
  // All else that it reads and does not make: `inputs`, the graph's inputs and buffers.
  std::vector<ValueId> reads;
};

struct Flow {
  explicit Flow(const Graph& graph);

  // The values that are made before a unit, and that it or a later one reads, the loss included.
  std::vector<ValueId> Crossing(int unit) const;

  ValueId loss;
  std::vector<UnitFlow> units;
  // For each node, the results of nodes that nothing reads after it.
  std::vector<std::vector<ValueId>> last_reads;
  // The values whose memory some node writes in place.
  std::vector<bool> is_overwritten;
};

}  // namespace lockstep
