// Reads a trace: the folder that lockstep.Recorder writes while a PyTorch script trains.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/report.pb.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// Turns the trace that the task's `recorded` field names into the reports that a run would have
// sent: one for its start, and one for each step. It returns InvalidArgument if the trace is
// damaged, or if the job does not describe the script's training.
absl::StatusOr<std::vector<v1::Report>> ReadTrace(const Task& task, const Inputs& inputs);

}  // namespace lockstep
