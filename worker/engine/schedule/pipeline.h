// Cutting units into stages, and playing their schedules through.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/engine/schedule/schedule.h"

namespace lockstep {

// The borders of `stages` stages whose most costly one costs least. A stage may begin only at a
// unit that is `open`. Nothing if too few are.
std::optional<std::vector<int>> BalanceStages(std::span<const double> costs,
                                              const std::vector<bool>& open, int stages);

// The share of the time in which the stages wait, if a backward costs two forwards and messages
// nothing. An exchange waits for both of its stages. Nothing if they deadlock.
std::optional<double> IdleShare(std::span<const std::vector<Action>> stages,
                                std::span<const double> costs);

}  // namespace lockstep
