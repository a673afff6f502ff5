// Compares the observations of two runs. Pure functions, which read the runs from step 0.
#pragma once

#include <optional>

#include "coordinator/verdict/observation_reader.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// In fp64, the relative distance that rounding stays below and faults do not.
inline constexpr double kTwinTolerance = 1e-8;

// The first difference in the bits, in any phase or in one; nothing if the runs agree throughout. A
// tensor or a step that only one has is a difference.
absl::StatusOr<std::optional<v1::Difference>> FirstDifference(Observed reference,
                                                              Observed candidate,
                                                              std::optional<v1::Phase> only = {});

struct Agreement {
  v1::Twin twin;
  // Absent if the runs agree for as long as they can be judged.
  std::optional<v1::Difference> difference;
  // Rounding itself grew past the tolerance after the steps that `twin` covers.
  bool is_chaotic = false;
};

// Judges two runs in fp64 by their sketches, in the phases that the candidate has if it is
// recorded.
// With a `nudged` reference, a distance counts only if it is far larger than the nudge's.
absl::StatusOr<Agreement> CompareTwins(Observed reference, Observed candidate, bool is_recorded,
                                       std::optional<Observed> nudged = {});

// The first gradient of a script that lies further from the `twin`'s than `floor`, and much further
// than those of our own `reference` do, which has the script's precision.
absl::StatusOr<std::optional<v1::Difference>> FirstGrossDifference(Observed twin,
                                                                   Observed reference,
                                                                   Observed script, double floor);

// What no rounding does to the gradients of step 1, at which both stand: to scale them all by a
// third or more, or to leave out a large one.
std::optional<v1::Difference> PlainDifference(const Observed& reference, const Observed& script);

// Describes the difference in one subject of the step at which both stand.
v1::Difference DifferenceAt(int step, const Observed& reference, const Observed& candidate,
                            const Observed::Key& key);

// The factor by which all of the step's gradients differ, give or take `spread` of it, if there is
// one that is clearly not 1.
std::optional<double> ConstantRatio(const Observed& reference, const Observed& candidate,
                                    double spread);

// Of the parameters and their gradients, in runs of at most `steps`.
absl::StatusOr<v1::Distances> MeasureDistances(Observed reference, Observed candidate, int steps);

}  // namespace lockstep
