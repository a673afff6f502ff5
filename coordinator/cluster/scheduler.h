// Decides which runs start, which wait and which make room.
//
// Jobs stand in one order: by priority, and then by their turn. A run may have any slot that no job
// ahead of it holds. If those are not free, the runs that hold them save and step aside, the last
// in the order first. So a later job may fill a gap, but never delays an earlier one by more than a
// checkpoint, and a large job cannot starve.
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

bool IsAhead(const ActiveJob& a, const ActiveJob& b);

// Whether any run waits, or has fewer ranks than it asks for.
bool WantsSlots(const std::list<ActiveJob>& jobs);

// Gives the job's run with this index an attempt, as BeginAttempt does, or says why it cannot.
using Starter = absl::FunctionRef<absl::Status(ActiveJob&, int run, const Dispatch&,
                                               std::span<const WorkerView>)>;

// Starts and pauses runs, and tells the others why they wait. `jobs` are in their order. The
// `free_slots` of the workers are all that may get a rank, whether or not they have one now.
void Schedule(std::list<ActiveJob>& jobs, std::vector<WorkerView> workers,
              const std::map<std::string, v1::Team>& teams, Starter start);

}  // namespace lockstep
