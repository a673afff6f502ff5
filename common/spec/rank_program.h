// Asks the program `lockstep-rank` the questions that it answers without training.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// Returns the program's path, which is beside the running program, or Unavailable if it is not
// installed.
absl::StatusOr<std::string> RankProgram();

absl::StatusOr<v1::HostDevices> AskForDevices();

// Checks each run against its model and data. InvalidArgument says what is wrong with a run. The
// plan has the engine's warnings, and also the runs if the task asks for an estimate.
absl::StatusOr<v1::Plan> CheckWithEngine(
    const v1::CheckTask& task, absl::FunctionRef<bool()> is_wanted = [] { return true; });

}  // namespace lockstep
