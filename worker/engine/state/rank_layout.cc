#include "worker/engine/state/rank_layout.h"

#include "worker/engine/mesh/axes.h"

namespace lockstep {

RankLayout::RankLayout(const Mesh& mesh, const Graph& whole, Part part, const Deal& deal,
                       const std::vector<int>& stages, PerAxis<int> slices)
    : mesh(mesh),
      data_mesh(mesh.SubMesh({kReplicateAxis, kShardAxis})),
      expert_mesh(data_mesh.Reshaped({{kReplicateAxis, deal.replicate},
                                      {kShardAxis, deal.shard / deal.expert},
                                      {kExpertAxis, deal.expert}})),
      stack_mesh(expert_mesh.SubMesh({kReplicateAxis, kShardAxis})),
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

bool RankLayout::leads_slices() const {
  return mesh.coordinate(kTensorAxis) == 0 && mesh.coordinate(kSpatialAxis) == 0;
}

}  // namespace lockstep
