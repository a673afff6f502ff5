#include "coordinator/cluster/cluster.h"

#include "common/status.h"
#include "coordinator/cluster/attempts.h"
#include "coordinator/cluster/judging.h"
#include "coordinator/cluster/reconcile.h"

namespace lockstep {

absl::Status Cluster::Recover() {
  RETURN_IF_ERROR(state_.workers.Load());
  RETURN_IF_ERROR(state_.teams.Load());
  ASSIGN_OR_RETURN(std::vector<ActiveJob> unfinished, state_.stores.jobs().Unfinished());
  state_.queue.Assign(std::move(unfinished));
  if (state_.options.adopts) state_.reconnect_deadline = state_.now.steady + state_.options.lease;
  for (ActiveJob& active : state_.queue.jobs()) {
    for (v1::AttemptRecord& attempt : *active.record.mutable_attempts())
      AdoptAttempt(state_, active, attempt);
  }
  for (const ActiveJob& active : state_.queue.jobs()) RequestVerdicts(state_, active);
  Reconcile(state_);
  return absl::OkStatus();
}

void Cluster::SetTime(ClusterTime now) {
  const absl::Duration gap = now.steady - std::exchange(state_.now, now).steady;
  // The coordinator itself was held up, so it is no fault of the workers that none was heard.
  if (gap > state_.options.lease / 2) state_.leases.ExcuseAll(now.steady);
}

void Cluster::Judge() {
  JudgeNextJob(state_);
  Reconcile(state_);
}

void Cluster::Tick() {
  for (Lease* lease : state_.leases.Expired(state_.now.steady)) {
    ++leases_lost_;
    DropWorker(state_, *lease,
               "sent no heartbeat for " + absl::FormatDuration(state_.options.lease));
  }
  DropWorkersThatCannotKill(state_);
  Reconcile(state_);
}

}  // namespace lockstep
