#pragma once

#include <cstdint>
#include <random>
#include <stdexcept>

#include "absl/time/time.h"
#include "tests/coordinator/simulation/simulation.h"

namespace lockstep::simulation {

inline constexpr absl::Duration kLease = absl::Seconds(10);

// What all parts of one simulation share: its random numbers, its clock and its tally.
struct World {
  std::mt19937_64 random;
  Tally& tally;
  absl::Time now = absl::UnixEpoch() + absl::Hours(1000);
  // While this is set, messages are lost and delayed, and the coordinator may crash.
  bool is_unreliable = true;

  int Below(size_t count) { return static_cast<int>(random() % count); }
  bool OneIn(int count) { return Below(count) == 0; }
  bool MisbehavesOneIn(int count) { return is_unreliable && OneIn(count); }
};

inline void Require(bool holds, const char* invariant) {
  if (!holds) throw std::runtime_error(invariant);
}

// Stands in for a training step. The "weights" after a step depend on every step before it.
inline uint64_t Train(uint64_t weights, int step) { return weights * 6364136223846793005 + step; }

}  // namespace lockstep::simulation
