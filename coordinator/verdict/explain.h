// Tells the user where to look for the cause of a difference. These are pure functions, which fill
// in a difference's rank, operator, pattern and explanation. All readers must stand at the step of
// the difference.
#pragma once

#include <string>
#include <string_view>

#include "coordinator/verdict/observation_reader.h"
#include "coordinator/verdict/operator_traces.h"

namespace lockstep {

// One side of a comparison, with what it observed the first time and what its replay observed.
struct ReplayedRun {
  const v1::Run& run;
  const ObservationReader& original;
  const ObservationReader& replay;
  OperatorTraces traces;
};

// Names the operator, the ranks or the device at which the replays point.
void ExplainByReplay(const ReplayedRun& reference, const ReplayedRun& candidate,
                     ExpectedMatch match, v1::Difference& difference);

// Says what the observations show by themselves, such as different samples or a constant ratio.
void ExplainByObservations(const ObservationReader& reference, const ObservationReader& candidate,
                           v1::Difference& difference);

// Explains a difference in a recorded script, which cannot be replayed. `lr_ratio` is the script's
// learning rate in that step divided by the job's.
void ExplainScript(const v1::Recording& recording, const ObservationReader& reference,
                   const ObservationReader& script, double lr_ratio, v1::Difference& difference);

// Returns a sentence such as "Every gradient is 0.25 times the reference's, which suggests ...".
std::string RatioText(double ratio);

// Appends a sentence to the explanation, and sets the pattern unless the difference has one.
void AddExplanation(v1::Difference& difference, std::string_view sentence,
                    v1::Difference::Pattern pattern = {});

}  // namespace lockstep
