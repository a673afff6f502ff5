// Commits the checkpoints that ranks write, and decides from which of them a run can go on.
#pragma once

#include "absl/status/status.h"
#include "coordinator/cluster/state.h"
#include "coordinator/store/stores.h"

namespace lockstep {

// Commits each checkpoint for which all of the attempt's ranks have reported their parts. Older
// checkpoints are removed only after the new one is durable. It lets go of the cluster's lock, and
// stops if the attempt has ended meanwhile.
absl::Status CommitCheckpoints(ClusterState& state, const std::string& job_id,
                               const std::string& attempt_id);

// Marks the checkpoint that the attempt could not load as damaged, so that the run's next attempt
// starts from the one before, or from step 0. A fork cannot start from step 0, and gets DataLoss.
// A probe marks nothing. It starts again from step 0, or gets DataLoss if it takes single steps.
absl::Status FallBackFromDamagedCheckpoint(ActiveJob& active, const v1::AttemptRecord& attempt,
                                           CheckpointStore& checkpoints);

// Makes a checkpoint the run's best if it is under `keep_best`, and has none with a lower
// validation loss. Of two with the same loss, the earlier stays.
void ConsiderForBest(const v1::CheckpointSummary& saved, v1::Run& run);

// Returns FailedPrecondition if a run's checkpoint lacks state that the run needs to go on.
absl::Status CheckResumable(const v1::Job& job, CheckpointStore& checkpoints);

}  // namespace lockstep
