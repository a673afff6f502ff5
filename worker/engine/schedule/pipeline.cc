#include "worker/engine/schedule/pipeline.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <ranges>
#include <utility>

namespace lockstep {
namespace {

struct SimulatedStage {
  // The exchange that the stage has come to: one transfer, or a send joined with a receive.
  std::span<const Action> Exchange() const {
    return left.first(left.empty() ? 0 : left[0].joins_next ? 2 : 1);
  }

  // Advances the clock over all actions before the next exchange.
  void Compute(std::span<const double> costs) {
    for (; !left.empty() && !left[0].is_pipeline_transfer(); left = left.subspan(1)) {
      const Action& action = left[0];
      if (action.kind != Action::kForward && action.kind != Action::kBackward) continue;
      const double cost =
          costs[action.unit] * action.rounds * (action.kind == Action::kForward ? 1 : 2);
      clock += cost;
      busy += cost;
    }
  }

  std::span<const Action> left;
  double clock = 0;
  double busy = 0;
};

// Whether two neighbours have come to the two ends of one exchange.
bool AreAtSameExchange(std::span<const Action> earlier, std::span<const Action> later) {
  const auto answers = [](const Action& one, const Action& other) {
    return one.faces_next_stage() && !other.faces_next_stage() && one.sends() != other.sends() &&
           one.round == other.round;
  };
  return !earlier.empty() && std::ranges::equal(earlier, later | std::views::reverse, answers);
}

}  // namespace

std::optional<std::vector<int>> BalanceStages(std::span<const double> costs,
                                              const std::vector<bool>& may_begin, int stages) {
  constexpr double kImpossible = std::numeric_limits<double>::infinity();
  const int units = static_cast<int>(costs.size());
  if (stages > units) return std::nullopt;
  std::vector<double> before(units + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);
  // For the best way to divide the first u units into s stages, best[s][u] holds the cost of the
  // costliest stage and the unit at which the last stage begins.
  std::vector best(stages + 1, std::vector(units + 1, std::pair(kImpossible, 0)));
  best[0][0].first = 0;
  for (int stage = 1; stage <= stages; ++stage) {
    for (int end = 1; end <= units; ++end) {
      for (int begin = 0; begin < end; ++begin) {
        if (begin > 0 && !may_begin[begin]) continue;
        const double worst = std::max(best[stage - 1][begin].first, before[end] - before[begin]);
        if (worst <= best[stage][end].first) best[stage][end] = {worst, begin};
      }
    }
  }
  if (best[stages][units].first == kImpossible) return std::nullopt;
  std::vector<int> boundaries(stages + 1, units);
  for (int stage = stages; stage > 0; --stage)
    boundaries[stage - 1] = best[stage][boundaries[stage]].second;
  return boundaries;
}

std::optional<double> BubbleFraction(std::span<const std::vector<Action>> stages,
                                     std::span<const double> costs) {
  std::vector<SimulatedStage> simulated;
  for (const std::vector<Action>& actions : stages)
    simulated.emplace_back(SimulatedStage{actions}).Compute(costs);
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (size_t stage = 1; stage < stages.size(); ++stage) {
      if (!AreAtSameExchange(simulated[stage - 1].Exchange(), simulated[stage].Exchange()))
        continue;
      has_moved = true;
      const double clock = std::max(simulated[stage - 1].clock, simulated[stage].clock);
      for (SimulatedStage& side : std::span(simulated).subspan(stage - 1, 2)) {
        side.clock = clock;
        side.left = side.left.subspan(side.Exchange().size());
        side.Compute(costs);
      }
    }
  }
  double busy = 0;
  double end = 0;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    if (!simulated[stage].left.empty()) return std::nullopt;
    busy += simulated[stage].busy;
    end = std::max(end, simulated[stage].clock);
  }
  return end == 0 ? 0 : 1 - busy / (end * static_cast<double>(stages.size()));
}

}  // namespace lockstep
