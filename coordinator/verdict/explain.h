// Says where to look for a difference. Pure functions, which fill in the difference's rank,
// operator, pattern and explanation.
#pragma once

#include "coordinator/verdict/observation_reader.h"
#include "coordinator/verdict/operator_traces.h"

namespace lockstep {

// A run that differs or is the reference, and its replay, both at the step of the difference.
struct Witness {
  const v1::Run& run;
  const Observed& original;
  const Observed& replay;
  Traces traces;
};

void ExplainByReplay(const Witness& reference, const Witness& candidate, Likeness likeness,
                     v1::Difference& difference);

// For a difference that no replay can tell more of. Both runs stand at its step.
void ExplainAtSight(const Observed& reference, const Observed& candidate,
                    v1::Difference& difference);

// `lr_ratio` is the script's learning rate at that step over the job's.
void ExplainRecording(const v1::Recording& recording, const Observed& reference,
                      const Observed& script, double lr_ratio, v1::Difference& difference);

// "every gradient is 0.25 times the reference's, which suggests ...".
std::string RatioText(double ratio);

// Adds a sentence. The first pattern stays.
void Say(v1::Difference& difference, std::string_view sentence,
         v1::Difference::Pattern pattern = {});

}  // namespace lockstep
