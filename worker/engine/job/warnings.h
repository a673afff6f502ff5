// What a user should know of a job that can run.
#pragma once

#include <string>

#include "worker/engine/job/task.h"

namespace lockstep {

// Says why the result depends on `cut.data` by more than rounding, or is empty if it does not.
std::string CutDependence(const Task& task);

// Appends to the model's warnings. `knows_steps` is false while the samples have not been counted.
void AddWarnings(Task& task, bool knows_steps);

}  // namespace lockstep
