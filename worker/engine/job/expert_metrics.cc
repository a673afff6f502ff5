#include "worker/engine/job/expert_metrics.h"

#include <algorithm>

#include "common/spec/expert_loads.h"

namespace lockstep {

void AddExpertMetrics(const Graph& graph, const RoutingLog& log, bool is_last_step,
                      v1::StepMetrics& metrics) {
  // This bounds what the coordinator stores for a long run of a large model.
  constexpr int64_t kLoadsPerStep = 256;
  int64_t experts = 0;
  for (const RoutingLog::Layer& layer : log.layers) {
    experts += std::ssize(layer.loads);
    metrics.set_expert_imbalance(std::max(metrics.expert_imbalance(), Imbalance(layer.loads)));
  }
  if (!is_last_step && metrics.step() % ((experts - 1) / kLoadsPerStep + 1) != 0) return;
  for (size_t i = 0; i < log.layers.size(); ++i) {
    v1::ExpertLoads& loads = *metrics.add_expert_loads();
    loads.set_module(graph.expert_layers[i].module);
    loads.mutable_tokens()->Assign(log.layers[i].loads.begin(), log.layers[i].loads.end());
  }
}

}  // namespace lockstep
