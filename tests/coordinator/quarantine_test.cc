#include "coordinator/cluster/quarantine.h"

#include "gmock/gmock.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// All faults are those of slot 1 of a worker with two slots. Times are in minutes.
class QuarantineTest : public TestWithStores {
 protected:
  static absl::Time At(int minutes) { return absl::UnixEpoch() + absl::Minutes(1000 + minutes); }
  bool FaultQuarantines(int time) { return CountSlotFault(workers_, "w", 1, At(time)).has_value(); }
  std::vector<int> SlotsAt(int time) { return QuarantinedSlots(workers_.Get("w"), 2, At(time)); }

  WorkerStore workers_{stores_.database()};
};

TEST_F(QuarantineTest, TheThirdFaultInARowCostsHalfAnHourAndOutlastsARestart) {
  EXPECT_FALSE(FaultQuarantines(0));
  EXPECT_FALSE(FaultQuarantines(1));
  EXPECT_TRUE(FaultQuarantines(2));
  EXPECT_THAT(SlotsAt(31), ElementsAre(1));
  EXPECT_THAT(SlotsAt(32), IsEmpty());

  WorkerStore restarted(stores_.database());
  ASSERT_OK(restarted.Load());
  EXPECT_THAT(QuarantinedSlots(restarted.Get("w"), 2, At(31)), ElementsAre(1));
}

TEST_F(QuarantineTest, ASuccessOrAQuietHourStartsTheCountAgain) {
  for (const int time : {0, 1}) EXPECT_FALSE(FaultQuarantines(time));
  ClearSlotFaults(workers_, "w", 1);
  for (const int time : {2, 3, 63, 64}) EXPECT_FALSE(FaultQuarantines(time)) << time;
  EXPECT_TRUE(FaultQuarantines(65));
}

TEST_F(QuarantineTest, AWrongResultHoldsUntilTheUncordonEvenIfItCannotBeStored) {
  SetWritable(false);
  QuarantineUntilUncordoned(workers_, "w", 1, At(0));
  EXPECT_THAT(SlotsAt(365 * 24 * 60), ElementsAre(1));
  SetWritable(true);
  ASSERT_OK(workers_.Erase("w"));
  EXPECT_THAT(SlotsAt(1), IsEmpty());
}

}  // namespace
}  // namespace lockstep
