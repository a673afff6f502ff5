#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "worker/engine/graph/call.h"

namespace lockstep {

// Holds one T for each CutAxis.
template <typename T>
using PerAxis = std::array<T, 2>;

// The values of a rank's graph that stand for one value of the whole graph. Along an axis on which
// the value is spread, there is a cell for each of the rank's slices. Along any other axis, the
// slices share one cell.
struct Cells {
  PerAxis<bool> is_spread = {};
  // The sharding along each axis. Cells that are spread without one are copies, or terms of a sum.
  PerAxis<std::optional<Cut>> cuts = {};
  std::vector<ValueId> ids = {};
};

// Creates the cells of a rank's graph, and the moves between them.
class CellWriter {
 public:
  // `own` are the rank's slices. `graph` and `shapes` must outlive the writer.
  CellWriter(PerAxis<TileRange> own, Graph& graph, Values& shapes)
      : own_(own), graph_(graph), shapes_(shapes) {}

  // For a value that is spread along these axes, lists the slices of each cell in the order of
  // `ids`.
  std::vector<PerAxis<int>> SlicesOf(PerAxis<bool> is_spread) const;
  // Returns the cell that serves these slices.
  ValueId At(const Cells& cells, PerAxis<int> slices) const;

  // Returns `cells` with new ids, and records each one's part of the shape of the `whole` value.
  Cells Fresh(Cells cells, const c10::IValue& whole);

  // Appends a move of `from` along an axis, on behalf of the node `origin`, and returns its
  // results.
  Cells Move(const Cells& from, CutAxis axis, const lockstep::Move& move, const c10::IValue& whole,
             const Node& origin);

  // Returns what becomes Part::slices.
  const std::map<ValueId, PerAxis<int>>& slices() const { return slices_; }

 private:
  PerAxis<TileRange> own_;
  Graph& graph_;
  Values& shapes_;
  std::map<ValueId, PerAxis<int>> slices_;
};

}  // namespace lockstep
