// Finds where the observations of two runs differ. These are pure functions.
//
// A function that takes readers by value moves them to the steps that it needs. One that takes
// them by reference looks only at the step at which they stand.
#pragma once

#include <optional>
#include <span>

#include "coordinator/verdict/observation_reader.h"
#include "lockstep/v1/job.pb.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// In fp64, rounding stays below this relative distance, and faults exceed it.
inline constexpr double kTwinTolerance = 1e-8;

// Describes the difference in one tensor of the step at which both readers stand.
v1::Difference DifferenceAt(int step, const ObservationReader& reference,
                            const ObservationReader& candidate, const ObservationReader::Key& key);

// Finds the first tensor of a step whose bits differ, in any phase or in the phase `only`. A tensor
// or a step that only one run has counts as a difference. If only the digest of either run's step
// is known, the difference names no tensor.
absl::StatusOr<std::optional<v1::Difference>> DifferenceInStep(int step,
                                                               ObservationReader reference,
                                                               ObservationReader candidate,
                                                               std::optional<v1::Phase> only = {});

// The result of comparing two runs in fp64.
struct Agreement {
  // The steps over which the runs agree, and their largest distance in those steps.
  v1::Twin twin;
  // The first difference that rounding does not explain, if there is one.
  std::optional<v1::Difference> difference;
  // Whether the comparison stopped early because rounding alone had outgrown the tolerance.
  bool is_chaotic = false;
  // The largest distance that would have passed in the steps of `twin`.
  double tolerance = kTwinTolerance;
};

// Compares two fp64 runs by their sketches, over at most kTwinSteps steps. If the candidate is a
// recorded script, only what its trace holds is compared. If `nudged` is given, a distance counts
// as a difference only if it is 1,000 times the distance of `nudged` from the reference.
absl::StatusOr<Agreement> CompareTwins(ObservationReader reference, ObservationReader candidate,
                                       bool is_recorded,
                                       std::optional<ObservationReader> nudged = {});

// Compares two fp64 runs that have taken each of `steps` alone, from equal states, and adds the
// result to `agreement`. `nudged` is as for CompareTwins. A step in which it excuses a distance
// counts as agreeing only if a fault of 1e-4 would still have shown.
absl::StatusOr<Agreement> CompareSingleSteps(Agreement agreement, std::span<const int> steps,
                                             ObservationReader reference,
                                             ObservationReader candidate,
                                             std::optional<ObservationReader> nudged = {});

// Judges a script that does not compute in fp64. `reference` is our run in the script's precision,
// and `twin` is that run in fp64. Finds the first gradient of the script whose distance from the
// twin's is above `floor`, and far above the distances that rounding has caused so far.
absl::StatusOr<std::optional<v1::Difference>> FirstGrossDifference(ObservationReader twin,
                                                                   ObservationReader reference,
                                                                   ObservationReader script,
                                                                   double floor);

// Finds a gradient of a script that is grossly off in a step after `judged`, although all were
// close in the step before. Rounding seldom grows so fast.
absl::StatusOr<std::optional<v1::Difference>> FirstSuddenDifference(ObservationReader reference,
                                                                    ObservationReader script,
                                                                    int judged);

// Finds a fault in a script's gradients that no precision explains: they are all scaled by about a
// third or more, or a large one is missing. Both readers must stand at step 1.
std::optional<v1::Difference> ScaledOrMissingGradient(const ObservationReader& reference,
                                                      const ObservationReader& script);

// Returns the factor by which all of the candidate's gradients differ from the reference's, if they
// share one that is clearly not 1. Each gradient may deviate from it by the fraction `spread`.
std::optional<double> ConstantRatio(const ObservationReader& reference,
                                    const ObservationReader& candidate, double spread);

// Tabulates the distance of each parameter and gradient, at each step at which a run of `steps`
// steps takes sketches.
absl::StatusOr<v1::Distances> MeasureDistances(ObservationReader reference,
                                               ObservationReader candidate, int steps);

}  // namespace lockstep
