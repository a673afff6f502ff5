#pragma once

#include "absl/status/status.h"
#include "common/io/file.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// Writes a run's metrics as an event file in `root`/JOB/RUN, replacing an earlier one. The wall
// time of a step is the job's creation time plus the durations of the steps so far.
absl::Status WriteTensorBoard(const v1::Job& job, const v1::Run& run,
                              const v1::ListMetricsResponse& metrics, const Path& root);

}  // namespace lockstep
