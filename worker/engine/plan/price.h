#pragma once

#include <functional>
#include <set>
#include <span>

#include "lockstep/v1/plan.pb.h"
#include "worker/engine/job/task.h"
#include "worker/engine/plan/activations.h"
#include "worker/engine/schedule/schedule.h"

namespace lockstep {

// A rank's part of the model, and the memory that its units need for a micro-batch of one size.
struct TileCosts {
  TileCosts(const Task& task, Part rank_part);

  Part part;
  Flow flow;
  std::vector<Bucket> buckets;
  std::vector<UnitMemory> memory;
  std::vector<bool> has_gradient;  // By value.
  std::set<ValueId> stacks;
  ScheduleOptions schedule_options;
};

// The number of partial sums that all reduction groups hold together after their last rounds.
int64_t SubtreesOfAllGroups(const Deal& deal);

// Estimates one rank's memory and traffic in any step but the first, when optimizer state exists.
// `rank` is its position in the data mesh, and `costs` gives the costs of a micro-batch by its
// number. `subtrees` is from SubtreesOfAllGroups.
v1::RankPlan Price(const Task& task, const Stage& stage, int rank, int64_t subtrees,
                   const std::function<const TileCosts&(int tile)>& costs);

}  // namespace lockstep
