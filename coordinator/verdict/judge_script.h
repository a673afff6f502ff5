#pragma once

#include "absl/status/status.h"
#include "coordinator/verdict/comparison.h"

namespace lockstep {

// Judges a candidate that is the trace of a user's script, against a twin of the reference. If the
// verdict needs a probe that has not ended, this queues the probe and returns OK without a verdict.
absl::Status JudgeScript(Comparison& comparison);

}  // namespace lockstep
