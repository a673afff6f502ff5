#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "worker/engine/graph/call.h"

namespace lockstep {

// By CutAxis.
template <typename T>
using PerAxis = std::array<T, 2>;

// A value of the whole graph, as values of a rank's graph: one for each of the rank's slices along
// each axis on which it is spread.
struct Cells {
  PerAxis<bool> is_spread = {};
  // Along an axis on which it is spread without a cut, it has copies or the terms of a sum.
  PerAxis<std::optional<Cut>> cuts = {};
  std::vector<ValueId> ids = {};
};

// A rank's graph, as it is being written.
class CellWriter {
 public:
  // `own` are the rank's slices. `graph` and `shapes` must outlive the writer.
  CellWriter(PerAxis<TileRange> own, Graph& graph, Values& shapes)
      : own_(own), graph_(graph), shapes_(shapes) {}

  // The slices of each of the cells of a value that is spread so, in the order of its ids.
  std::vector<PerAxis<int>> SlicesOf(PerAxis<bool> is_spread) const;
  ValueId At(const Cells& cells, PerAxis<int> slices) const;

  // Gives `cells` new ids, with their parts of the `whole` value's shape.
  Cells Fresh(Cells cells, const c10::IValue& whole);

  // Appends the move of `from` along an axis, on behalf of the node `origin`.
  Cells Move(const Cells& from, CutAxis axis, const lockstep::Move& move, const c10::IValue& whole,
             const Node& origin);

  // Appends a node with the module, source and mode of `origin`.
  void Append(const Node& origin, std::string_view op, std::vector<Argument> arguments,
              std::vector<ValueId> results);

  // As Part::slices.
  const std::map<ValueId, PerAxis<int>>& slices() const { return slices_; }

 private:
  PerAxis<TileRange> own_;
  Graph& graph_;
  Values& shapes_;
  std::map<ValueId, PerAxis<int>> slices_;
};

}  // namespace lockstep
