// Divides a model's units among pipeline stages, and simulates the stages' schedules.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/engine/schedule/schedule.h"

namespace lockstep {

// Divides units with the given `costs` into `stages` consecutive stages, so that the costliest
// stage costs as little as possible. A stage may begin at unit u only if `may_begin[u]` is set.
// Returns the first unit of each stage followed by the number of units, or nothing if there are too
// few places to begin.
std::optional<std::vector<int>> BalanceStages(std::span<const double> costs,
                                              const std::vector<bool>& may_begin, int stages);

// Simulates the stages' lists of actions, and returns the fraction of the time that the stages
// spend waiting, or nothing if they deadlock. `costs` has the cost of each unit's forward. A
// backward costs twice that. A transfer takes no time, but waits for both of its stages.
std::optional<double> BubbleFraction(std::span<const std::vector<Action>> stages,
                                     std::span<const double> costs);

}  // namespace lockstep
