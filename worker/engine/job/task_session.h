#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "worker/engine/job/task.h"
#include "worker/engine/train/session.h"

namespace lockstep {

// Makes the task's session for this rank's place in `mesh`. Its tensors have no values yet.
// Collective. `task` must outlive it.
absl::StatusOr<std::unique_ptr<Session>> OpenSession(const Task& task, const Mesh& mesh);

}  // namespace lockstep
