#include "coordinator/cluster/lease_table.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// Leases last 10 seconds. Times are in seconds.
class LeaseTableTest : public testing::Test {
 protected:
  static absl::Time At(int seconds) { return absl::FromUnixSeconds(seconds); }
  static v1::Worker Named(const std::string& name) {
    return Parse<v1::Worker>("name: '" + name + "'");
  }

  WorkerStream Join(const std::string& id, const std::string& name, int time) {
    return leases_.Connect(leases_.Grant(id, Named(name), At(time)), At(time));
  }

  std::vector<std::string> ExpiredAt(int time) {
    std::vector<std::string> ids;
    for (const Lease* lease : leases_.Expired(At(time))) ids.push_back(lease->id);
    return ids;
  }

  LeaseTable leases_{absl::Seconds(10)};
};

TEST_F(LeaseTableTest, ALeaseExpiresOnlyAfterItsDurationWithoutAHeartbeat) {
  Join("quiet", "a", 0);
  Join("lively", "b", 0);
  ASSERT_OK(leases_.Renew("lively", At(8)).status());
  EXPECT_THAT(ExpiredAt(10), IsEmpty());
  EXPECT_THAT(ExpiredAt(11), ElementsAre("quiet"));
  EXPECT_THAT(ExpiredAt(18), ElementsAre("quiet"));
  EXPECT_THAT(ExpiredAt(19), ElementsAre("quiet", "lively"));
}

TEST_F(LeaseTableTest, AnEndedLeaseStaysEndedWhenItsWorkerJoinsAgain) {
  const WorkerStream first = Join("first", "a", 0);
  leases_.End(leases_.At("first"));
  EXPECT_EQ(leases_.FindByName("a"), nullptr);
  Join("second", "a", 1);
  EXPECT_EQ(leases_.FindByName("a")->id, "second");
  EXPECT_TRUE(absl::IsAborted(leases_.Renew("first", At(2)).status()));
  EXPECT_TRUE(absl::IsAborted(leases_.FindByStream(first).status()));
}

TEST_F(LeaseTableTest, ANewStreamRenewsTheLeaseAndSupersedesTheOldOne) {
  const WorkerStream old_stream = Join("lease", "a", 0);
  const WorkerStream new_stream = leases_.Connect(leases_.At("lease"), At(9));
  EXPECT_TRUE(absl::IsCancelled(leases_.FindByStream(old_stream).status()));
  EXPECT_EQ(leases_.FindByStream(new_stream).value()->id, "lease");
  EXPECT_THAT(ExpiredAt(19), IsEmpty());
}

TEST_F(LeaseTableTest, ANameIsRefusedForGoodOnlyWhileItsHolderIsHeardFrom) {
  Join("lease", "a", 0);
  ASSERT_OK(leases_.CheckNameIsFree("b", At(1)));
  EXPECT_TRUE(absl::IsAlreadyExists(leases_.CheckNameIsFree("a", At(5))));
  EXPECT_TRUE(absl::IsUnavailable(leases_.CheckNameIsFree("a", At(6))));
}

TEST_F(LeaseTableTest, ARestoredLeaseWaitsOneDurationForItsWorkerAndDoesNotHoldItsName) {
  const Lease& lease = leases_.Restore("lease", Named("a"), At(100));
  EXPECT_FALSE(lease.has_stream());
  EXPECT_EQ(lease.excused_until, At(115));
  ASSERT_OK(leases_.CheckNameIsFree("a", At(100)));
  EXPECT_THAT(ExpiredAt(110), IsEmpty());
  EXPECT_THAT(ExpiredAt(111), ElementsAre("lease"));
}

TEST_F(LeaseTableTest, ACoordinatorThatWasHeldUpGivesEveryLeaseAFreshStart) {
  Join("one", "a", 0);
  Join("two", "b", 0);
  EXPECT_LT(leases_.At("one").excused_until, At(0));
  leases_.ExcuseAll(At(60));
  EXPECT_THAT(ExpiredAt(70), IsEmpty());
  EXPECT_THAT(ExpiredAt(71), ElementsAre("one", "two"));
  EXPECT_EQ(leases_.At("two").excused_until, At(75));
}

}  // namespace
}  // namespace lockstep
