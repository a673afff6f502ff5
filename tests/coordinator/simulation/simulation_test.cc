#include "tests/coordinator/simulation/simulation.h"

#include <iostream>

#include "absl/log/globals.h"
#include "gtest/gtest.h"

namespace lockstep::simulation {
namespace {

// Whatever crashes, partitions, full disks and late messages there are:
// - no job is lost or run twice when the coordinator restarts;
// - an attempt that has ended writes nothing, and no two attempts share a slot;
// - a run loads only a committed checkpoint, and falls back from a damaged one;
// - a checkpoint is removed only after a newer one is committed, and never while it is the best;
// - every run that succeeds has the weights of an undisturbed one;
// - a verdict is right whenever it is given, and a candidate that fails still gets one.
TEST(SimulationTest, TheInvariantsHoldThroughTenThousandSchedules) {
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  Tally tally;
  ASSERT_NO_THROW(tally = Simulate(10'000));

  for (const auto& [what, count] : tally) std::cout << what << ": " << count << '\n';
  // The schedules must reach the situations that the invariants are about.
  for (const char* what : {"SUCCEEDED",
                           "FAILED",
                           "CANCELLED",
                           "ATTEMPT_ADOPTED",
                           "ATTEMPT_FAILED",
                           "ATTEMPT_PAUSING",
                           "CHECKPOINT_DAMAGED",
                           "calls within a call",
                           "crashes within a call",
                           "late reports",
                           "stale reports",
                           "restores",
                           "preemptions",
                           "resumes",
                           "smaller meshes",
                           "sweeps",
                           "older best checkpoints",
                           "IDENTICAL",
                           "DIVERGED",
                           "INCONCLUSIVE",
                           "early stops",
                           "turns",
                           "failed candidates that diverged",
                           "replays from a checkpoint"})
    EXPECT_GE(tally[what], 50) << what;
}

}  // namespace
}  // namespace lockstep::simulation
