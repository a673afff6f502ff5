#pragma once

#include "lockstep/v1/job.pb.h"
#include "worker/engine/graph/graph.h"
#include "worker/engine/ops/experts/routing.h"

namespace lockstep {

// Sets `expert_imbalance` and, if the step is due, `expert_loads`. `metrics` must have its step.
void AddExpertMetrics(const Graph& graph, const RoutingLog& log, bool is_last_step,
                      v1::StepMetrics& metrics);

}  // namespace lockstep
