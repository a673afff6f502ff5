// Reads the files that a script's trace has of single steps.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "lockstep/v1/job.pb.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// Translates the script's "NAME" or "NAME@SLOT", which may use any name of a tied weight, to the
// model's first name for it.
std::string OwnName(const Graph& graph, const std::string& name);

// Returns the value that each parameter had in the script before `step`, by its index in the
// model's state. `folder` is the trace's. No element is read here.
absl::StatusOr<std::map<int, InitialValue>> WeightsBefore(int step, const Model& model,
                                                          const Inputs& inputs,
                                                          const std::string& folder);

// Checks the script's updates, and sets `update_differs` or `unjudged_update` in `recording`.
//
// An optimizer treats each element on its own. So this gives the job's optimizer, in fp64, a sample
// of the script's weights and gradients, and expects the script's next weights up to fp32's
// rounding.
absl::Status CheckUpdates(const Task& task, const Inputs& inputs, v1::Recording& recording);

}  // namespace lockstep
