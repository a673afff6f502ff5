// A probe is an extra run that a verdict needs: a twin of some kind, or a replay.
//
// Within the coordinator, a job's probes follow the user's runs in `Job.runs`, so that they are
// scheduled and recovered like any other run. A probe's name is that of the user's run that it
// serves, a slash and its purpose. The names of the user's runs have no slash.
#pragma once

#include <string>

#include "coordinator/store/active_job.h"

namespace lockstep {

// Returns the index of the probe called `name`. If the job has none, this queues one that repeats
// the run with index `original` up to step `steps` at most. If that name belongs to a probe of
// other steps or of another tensor, a number is added to it.
int FindOrQueueProbe(ActiveJob& active, const std::string& name, int original, int steps,
                     const v1::Probe& probe);

std::string TwinName(const v1::Run& run);

// Whether a probe that is named after `run` is queued or running.
bool HasUnfinishedProbe(const v1::Job& job, const v1::Run& run);

// Returns the job as the API shows it, with its probes moved from `runs` to `probes`.
v1::Job PublicView(v1::Job job);

}  // namespace lockstep
