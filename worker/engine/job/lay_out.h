#pragma once

#include "absl/status/status.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// Sets the task's `cut`, `stages` and `shapes`, and refuses a cut or a mesh that its model cannot
// take. The task must have its finished model and its data.
absl::Status LayOut(Task& task);

}  // namespace lockstep
