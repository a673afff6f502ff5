// Reads what lockstep.Recorder wrote of a PyTorch script.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/report.pb.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// What the script would have reported as a run of the task, whose spec is `recorded`: a report for
// its start, and one for each step. InvalidArgument if the trace is damaged, or the job is not the
// script's.
absl::StatusOr<std::vector<v1::Report>> ReadRecording(const Task& task, const Inputs& inputs);

}  // namespace lockstep
