#pragma once

#include "absl/status/status.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// Runs the forward and the backward of an imported model on a micro-batch of each size in step 1,
// on the CPU and without autocast. That finds what no check of a graph does, such as an operator
// with no derivative. It does nothing for a built-in model, or for one too large to try within a
// second.
//   InvalidArgument: step 1 would fail.
absl::Status TryFirstStep(const Task& task);

}  // namespace lockstep
