#pragma once

#include "absl/status/status.h"
#include "common/io/file.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// Writes a run's metrics as an event file in `root`/JOB/RUN, in place of an earlier one. Its wall
// times are the job's creation plus the steps' own times.
absl::Status WriteTensorBoard(const v1::Job& job, const v1::Run& run,
                              const v1::ListMetricsResponse& metrics, const Path& root);

}  // namespace lockstep
