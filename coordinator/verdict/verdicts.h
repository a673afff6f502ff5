// Gives the verdicts of a comparison, and plans the probes that they need.
#pragma once

#include "absl/status/status.h"
#include "coordinator/store/active_job.h"
#include "coordinator/store/stores.h"

namespace lockstep {

// Gives each verdict that is certain by now, and queues the probes that the others need. The runs
// may still be training, but none may start during the call. It does nothing to a job that is no
// comparison.
absl::Status AdvanceVerdicts(ActiveJob& active, Stores& stores);

// Copies all that AdvanceVerdicts sets in a run.
void CopyVerdict(const v1::Run& from, v1::Run& to);

// Drops a job's probes and verdicts, which are out of date once its runs train further.
void ClearVerdicts(v1::Job& job);

}  // namespace lockstep
