#pragma once

#include "coordinator/cluster/state.h"

namespace lockstep {

// Does all that follows from a change to the cluster. It ends the attempts whose ranks are gone,
// moves runs off draining workers, starts and pauses runs as the scheduler says, finishes the jobs
// that are done, and saves each job that has changed. A job that cannot be saved stays in memory,
// and the next call tries again.
void Reconcile(ClusterState& state);

}  // namespace lockstep
