#pragma once

#include <functional>
#include <span>

#include "lockstep/v1/plan.pb.h"
#include "worker/engine/job/task.h"
#include "worker/engine/plan/activations.h"
#include "worker/engine/schedule/schedule.h"

namespace lockstep {

// What a rank's part of the model costs for a tile of some size.
struct TileCosts {
  TileCosts(const Task& task, Part rank_part);

  Part part;
  Flow flow;
  std::vector<Bucket> buckets;
  std::vector<UnitMemory> memory;
  Pace pace;
};

// Follows one rank through a step after the first, as the executor would. `rank` is within the
// deal, and `costs` gives those of a tile.
v1::RankPlan Price(const Task& task, const Stage& stage, int rank,
                   const std::function<const TileCosts&(int tile)>& costs);

}  // namespace lockstep
