#include "tests/coordinator/simulation.h"

#include <iostream>

#include "absl/log/globals.h"
#include "coordinator/store/schema.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

// O3, O4, O5, O8
TEST(SimulationTest, TheInvariantsHoldThroughTenThousandSchedules) {
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  Database database = Database::Open(":memory:").value();
  ASSERT_TRUE(Migrate(database).ok());
  Tally tally;
  for (uint64_t seed = 0; seed < 10'000; ++seed)
    ASSERT_NO_THROW(Simulate(seed, database, tally)) << "seed " << seed;

  for (const auto& [what, count] : tally) std::cout << what << ": " << count << '\n';
  // The schedules must reach what the invariants are about.
  for (const char* what :
       {"SUCCEEDED", "FAILED", "CANCELLED", "ATTEMPT_ADOPTED", "ATTEMPT_FAILED", "ATTEMPT_PAUSING",
        "CHECKPOINT_DAMAGED", "crashes within a call", "late reports", "stale reports", "restores",
        "preemptions", "resumes", "smaller meshes"})
    EXPECT_GE(tally[what], 50) << what;
}

}  // namespace
}  // namespace lockstep
