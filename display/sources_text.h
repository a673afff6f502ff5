#pragma once

#include <string>

#include "lockstep/v1/plan.pb.h"

namespace lockstep {

// A table of the run's sources of tokens, and the first sample of each with its targets marked. It
// is empty for a run that has no such sources.
std::string SourcesText(const v1::RunPlan& run);

}  // namespace lockstep
