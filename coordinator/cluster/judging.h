// Has the verdicts of comparisons worked out without the cluster's lock, as they read much.

#pragma once

#include "coordinator/cluster/state.h"

namespace lockstep {

// Asks for the job to be judged, if it is a comparison. Call it whenever a verdict may have
// become certain: a run has ended or saved a checkpoint, or a first difference has shown.
void RequestVerdicts(ClusterState& state, const ActiveJob& active);

// Gives the verdicts, or queues the probes, of one job for which that was asked. An error fails the
// job. Calls must not overlap.
void JudgeNextJob(ClusterState& state);

}  // namespace lockstep
