#include "worker/engine/partition/cells.h"

#include "worker/engine/graph/editor.h"
#include "worker/engine/graph/shapes.h"

namespace lockstep {

std::vector<PerAxis<int>> CellWriter::SlicesOf(PerAxis<bool> is_spread) const {
  const auto end = [&](CutAxis axis) {
    return is_spread[axis] ? own_[axis].end : own_[axis].begin + 1;
  };
  std::vector<PerAxis<int>> all;
  for (int slice = own_[kTensorCut].begin; slice < end(kTensorCut); ++slice) {
    for (int slab = own_[kSpatialCut].begin; slab < end(kSpatialCut); ++slab)
      all.push_back({slice, slab});
  }
  return all;
}

ValueId CellWriter::At(const Cells& cells, PerAxis<int> slices) const {
  int index = 0;
  for (const CutAxis axis : {kTensorCut, kSpatialCut}) {
    if (cells.is_spread[axis]) index = index * own_[axis].size() + slices[axis] - own_[axis].begin;
  }
  return cells.ids.at(index);
}

Cells CellWriter::Fresh(Cells cells, const c10::IValue& whole) {
  cells.ids.clear();
  for (const PerAxis<int> slices : SlicesOf(cells.is_spread)) {
    cells.ids.push_back(graph_.NewValue());
    slices_[cells.ids.back()] = {cells.is_spread[kTensorCut] ? slices[kTensorCut] : -1,
                                 cells.is_spread[kSpatialCut] ? slices[kSpatialCut] : -1};
    shapes_.resize(graph_.values);
    if (!whole.isTensor()) continue;
    std::vector<int64_t> shape = whole.toTensor().sizes().vec();
    for (const CutAxis axis : {kTensorCut, kSpatialCut}) {
      if (const auto& cut = cells.cuts[axis])
        shape.at(cut->dim) = cut->Length(slices[axis]) + 2 * cut->overlap;
    }
    shapes_.back() = Meta(shape, whole.toTensor().scalar_type());
  }
  return cells;
}

Cells CellWriter::Move(const Cells& from, CutAxis axis, const lockstep::Move& move,
                       const c10::IValue& whole, const Node& origin) {
  Cells to = from;
  to.is_spread[axis] = move.kind != Move::kReduce && move.kind != Move::kGather;
  to.cuts[axis] = move.kind == Move::kSplit || move.kind == Move::kExtend ? std::optional(move.cut)
                                                                          : std::nullopt;
  if (move.kind == Move::kRecut) to.cuts[axis] = move.target;
  to = Fresh(to, whole);
  // There is one move for each of the rank's slices of the other axis.
  PerAxis<bool> across = from.is_spread;
  across[axis] = false;
  for (const PerAxis<int> line : SlicesOf(across)) {
    const auto along = [&](const Cells& cells) {
      std::vector<ValueId> ids;
      for (PerAxis<int> at = line;
           at[axis] < own_[axis].end && (cells.is_spread[axis] || ids.empty()); ++at[axis]) {
        ids.push_back(At(cells, at));
      }
      return ids;
    };
    Argument inputs = Argument::List({});
    for (const ValueId id : along(from)) inputs.items.push_back(Argument::Of(id));
    Node& node = GraphEditor(graph_).For(origin).Append("lockstep::move", {inputs}, along(to));
    node.move = move;
    node.axis = axis;
    // Later nodes may share the move's results, and need gradients through them.
    node.records_gradient = true;
  }
  return to;
}

}  // namespace lockstep
