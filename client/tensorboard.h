#pragma once

#include "absl/status/status.h"
#include "common/io/file.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// Brings the event file in `root`/JOB/RUN up to date with a run's metrics. It only appends, since a
// running TensorBoard keeps the file open and reads on from where it stopped. The wall time of a
// step is the job's creation time plus the durations of the steps so far.
absl::Status WriteTensorBoard(const v1::Job& job, const v1::Run& run,
                              const v1::ListMetricsResponse& metrics, const Path& root);

}  // namespace lockstep
