// The questions that `lockstep-rank` answers without training. It lies beside the caller.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// Unavailable if it is not installed.
absl::StatusOr<std::string> RankProgram();

absl::StatusOr<v1::HostDevices> AskForDevices();

// Checks each run against its model and data; InvalidArgument says what is wrong with one. The plan
// has the engine's warnings and, if the task asks for an estimate, the runs.
absl::StatusOr<v1::Plan> CheckWithEngine(
    const v1::CheckTask& task, absl::FunctionRef<bool()> is_wanted = [] { return true; });

}  // namespace lockstep
