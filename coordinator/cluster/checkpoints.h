// Commits the checkpoints that ranks write, and decides from which of them a run can go on.
#pragma once

#include "absl/status/status.h"
#include "coordinator/cluster/environment.h"
#include "coordinator/store/stores.h"

namespace lockstep {

// Commits each checkpoint for which all of the attempt's ranks have reported their parts. Older
// checkpoints are removed only after the new one is durable.
absl::Status CommitCheckpoints(ActiveJob& active, v1::AttemptRecord& attempt, Stores& stores,
                               ClusterEnvironment& environment);

// Marks the checkpoint that the attempt could not load as damaged, so that the run's next attempt
// starts from the one before, or from step 0.
absl::Status FallBackFromDamagedCheckpoint(ActiveJob& active, const v1::AttemptRecord& attempt,
                                           CheckpointStore& checkpoints);

// Returns FailedPrecondition if a queued run's checkpoint lacks state that the run needs to go on.
absl::Status CheckResumable(const v1::Job& job, CheckpointStore& checkpoints);

void EraseFiles(const UnusedFiles& unused, ClusterEnvironment& environment);

}  // namespace lockstep
