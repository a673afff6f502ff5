#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>

#include "absl/time/time.h"
#include "lockstep/v1/job_spec.pb.h"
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

// Labels that plant a fault in a run. Each has the step in which the fault strikes.
inline constexpr char kDiffersFrom[] = "differs from";
inline constexpr char kOverflowsAt[] = "overflows at";

inline std::optional<int> StepOfLabel(const v1::JobSpec& run, const char* label) {
  const auto found = run.labels().find(label);
  return found == run.labels().end() ? std::nullopt : std::optional(std::stoi(found->second));
}

// Stands in for a training step. The "weights" after a step depend on every step before it.
inline uint64_t Train(const v1::JobSpec& run, uint64_t weights, int step) {
  return weights * 6364136223846793005 + step + (step == StepOfLabel(run, kDiffersFrom) ? 1 : 0);
}

}  // namespace lockstep::simulation
