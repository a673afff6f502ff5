#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace lockstep {

// Returns an expert's load divided by the mean of its layer's `loads`, or 0 if all of those are 0.
template <typename Loads>
double RelativeLoad(int64_t load, const Loads& loads) {
  const int64_t total = std::accumulate(loads.begin(), loads.end(), int64_t{0});
  return total == 0 ? 0
                    : static_cast<double>(load * std::ssize(loads)) / static_cast<double>(total);
}

// The relative load of a layer's busiest expert. `loads` must not be empty.
template <typename Loads>
double Imbalance(const Loads& loads) {
  return RelativeLoad(std::ranges::max(loads), loads);
}

}  // namespace lockstep
