// The last rewrites of a task's model, which depend on its weights, its optimizer and its data.
#pragma once

#include "absl/status/status.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// Joins the head to the loss, and applies `loss.dpo`, the validation's accuracy and what LoRA means
// for the frozen weights. None of that depends on the cut or the mesh. InvalidArgument names the
// field.
absl::Status FinishModel(Task& task);

}  // namespace lockstep
