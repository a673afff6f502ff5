// The life of an attempt: its start, its adoption after a restart, the loss of its workers, and its
// end. An attempt has one part for each of its workers. A part is released once the worker has
// reaped its ranks or lost its lease, and the attempt ends when all its parts are released.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/cluster/dispatch.h"
#include "coordinator/cluster/state.h"

namespace lockstep {

// One worker's part of an attempt, not yet released. Ending any attempt of the job invalidates it.
struct LivePart {
  ActiveJob& active;
  v1::AttemptRecord& attempt;
  v1::AttemptRecord::Part& part;
};

std::vector<LivePart> LivePartsOf(ClusterState& state, Lease& lease);

bool AreAllPartsReleased(const v1::AttemptRecord& attempt);

// Starts an attempt of the run with index `run`, from its newest checkpoint. The attempt is stored
// before any worker can hear of it. On an error the job is left as it was.
absl::Status StartAttempt(ClusterState& state, ActiveJob& active, int run, const Dispatch& dispatch,
                          std::span<const WorkerView> workers);

// Takes over an attempt that was running when the coordinator stopped, and restores its workers'
// leases. An attempt that cannot go on is aborted, which does not count towards `max_attempts`.
void AdoptAttempt(ClusterState& state, ActiveJob& active, v1::AttemptRecord& attempt);

// Aborts the attempt for a failure on one of its workers. A lost worker or connection does not
// count towards `max_attempts` if the coordinator's own absence may have caused it.
void RecordFailure(ClusterState& state, const LivePart& live, v1::Failure failure);

// Aborts a worker's attempts, releases its parts and ends its lease. `how` completes the sentence
// "worker NAME ...", as "disconnected" does.
void DropWorker(ClusterState& state, Lease& lease, std::string_view how);

// Drops the workers that have not managed to kill an aborted attempt's ranks within 12 leases'
// time.
void DropWorkersThatCannotKill(ClusterState& state);

// Draws the consequences of an attempt that the caller has removed from its job. The run succeeds,
// is queued again or fails, its slots may be quarantined, and the job's verdicts are
// requested.
void EndAttempt(ClusterState& state, ActiveJob& active, v1::AttemptRecord attempt);

}  // namespace lockstep
