// Decides which runs start, which wait, and which are preempted.
//
// Jobs stand in one order: by priority, and then by when they were queued. A run may have any slot
// that no job ahead of it holds. If later jobs hold those slots, their runs save a checkpoint and
// pause, the last in the order first. So a later job may fill a gap, but never delays an earlier
// one by more than a checkpoint, and a large job cannot starve.
//
// The runs of a comparison take turns in the same way if they cannot all have slots, so that a
// difference is found and explained early.
#pragma once

#include <list>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "coordinator/cluster/dispatch.h"
#include "lockstep/v1/admin_service.pb.h"

namespace lockstep {

// Whether any run is queued, or has fewer ranks than it asks for. If not, Schedule has no work.
bool WantsSlots(const std::list<ActiveJob>& jobs);

// Adds an attempt of the run with this index to the job, or returns why it cannot.
using AttemptStarter = absl::FunctionRef<absl::Status(ActiveJob&, int run, const Dispatch&,
                                                      std::span<const WorkerView>)>;

// Starts and pauses runs, and gives those that must wait a reason. `jobs` must be sorted by
// IsAhead. The workers' `free_slots` are all slots that may get a rank, including those that have
// one.
void Schedule(std::list<ActiveJob>& jobs, std::vector<WorkerView> workers,
              const std::map<std::string, v1::Team>& teams, AttemptStarter start);

}  // namespace lockstep
