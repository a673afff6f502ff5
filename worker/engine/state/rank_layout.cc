#include "worker/engine/state/rank_layout.h"

#include "worker/engine/mesh/axes.h"

namespace lockstep {

RankLayout::RankLayout(const Mesh& mesh, const Graph& whole, Part part, const Deal& deal,
                       const std::vector<int>& stages, PerAxis<int> slices)
    : mesh(mesh),
      data_mesh(mesh.SubMesh({kReplicateAxis, kShardAxis})),
      whole(whole),
      part(std::move(part)),
      flow(this->part.graph),
      deal(deal),
      stage(stages, mesh.coordinate(kPipelineAxis)),
      slices(slices),
      own_tiles(deal.TilesOf(data_mesh.rank())) {}

Slices RankLayout::SlicesAlong(CutAxis axis) const {
  return {&mesh.group(axis == kTensorCut ? kTensorAxis : kSpatialAxis), slices[axis]};
}

bool RankLayout::owns_tiles() const {
  return stage.is_last() && mesh.coordinate(kTensorAxis) == 0 && mesh.coordinate(kSpatialAxis) == 0;
}

}  // namespace lockstep
