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

// Checks each run against its model and data.
absl::StatusOr<v1::CheckResult> CheckWithEngine(
    const v1::CheckTask& task, absl::FunctionRef<bool()> is_wanted = [] { return true; });

// Returns InvalidArgument if a run is wrong. The plan has the engine's warnings, and also the runs
// if the task asked for an estimate.
absl::StatusOr<v1::Plan> PlanOf(const v1::CheckResult& result);

absl::StatusOr<v1::TokeniseResult> TokeniseWithEngine(const v1::TokeniseTask& task,
                                                      absl::FunctionRef<bool()> is_wanted);

}  // namespace lockstep
