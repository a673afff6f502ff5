// Judges the gradients of one step of a script that computes in fp32. This is a pure function.
//
// Rounding grows over steps, but not within one. So Lockstep takes the step from the script's own
// weights, in fp64 and in fp32. The distance between those two is what rounding explains.
#pragma once

#include <optional>
#include <span>

#include "coordinator/verdict/observation_reader.h"
#include "lockstep/v1/job.pb.h"

namespace lockstep {

// The relative change of the weights in the nudged twins of a script. It is some 30 times what
// fp32's rounding does to a layer's results, so one of two opposite nudges all but surely crosses
// any kink, such as ReLU's, that rounding can cross.
inline constexpr double kKinkNudge = 0x1p-16;

struct ScriptStepResult {
  // The largest distance of one of the script's gradients from the twin's.
  double worst_distance = 0;
  // The largest distance that would have passed, in any gradient.
  double tolerance = 0;
  // The first gradient that is further off than rounding explains, if there is one.
  std::optional<v1::Difference> difference;
};

// All readers must stand at `step`. `nudged` is empty, or has the twins with the two opposite
// nudges. They excuse a difference that kinks explain.
ScriptStepResult JudgeScriptStep(int step, const ObservationReader& twin,
                                 const ObservationReader& fp32_twin,
                                 const ObservationReader& script,
                                 std::span<const ObservationReader> nudged);

}  // namespace lockstep
