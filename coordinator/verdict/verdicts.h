// Gives the verdicts of a comparison, and plans the probes that they need.
#pragma once

#include "absl/status/status.h"
#include "coordinator/store/active_job.h"
#include "coordinator/store/stores.h"

namespace lockstep {

// Gives each verdict that can be given by now, and queues the probes that the others need. Call it
// whenever one of the job's runs or probes ends. It does nothing to a job that is no comparison.
absl::Status AdvanceVerdicts(ActiveJob& active, Stores& stores);

// Drops a job's probes and verdicts, which are out of date once its runs train further.
void ClearVerdicts(v1::Job& job);

}  // namespace lockstep
