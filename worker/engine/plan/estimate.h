#pragma once

#include "lockstep/v1/plan.pb.h"
#include "worker/engine/job/task.h"

namespace lockstep {

// Estimates each rank's peak memory and the bytes that it sends in a step. It walks through the
// schedule that the executor would run, and needs no weights and no device.
v1::RunPlan Estimate(const Task& task);

}  // namespace lockstep
