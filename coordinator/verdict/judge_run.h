#pragma once

#include "absl/status/status.h"
#include "coordinator/verdict/comparison.h"

namespace lockstep {

// Judges a candidate that Lockstep trained: by its bits if it does the reference's arithmetic, and
// otherwise by twins. If the verdict needs a probe that has not ended, this queues the probe and
// returns OK without a verdict. It does the same while a later step could still change the verdict.
absl::Status JudgeRun(Comparison& comparison);

}  // namespace lockstep
