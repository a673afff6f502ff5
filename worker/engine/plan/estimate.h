#pragma once

#include "lockstep/v1/plan.pb.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// Prices each rank's schedule for memory and traffic, with no weights and no arithmetic.
v1::RunPlan Estimate(const Task& task);

}  // namespace lockstep
