#include "coordinator/store/job_store.h"

#include "gmock/gmock.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

class JobStoreTest : public TestWithStores {
 protected:
  static std::vector<std::string> Ids(const ListPage<v1::Job>& page) {
    std::vector<std::string> ids;
    for (const v1::Job& job : page.items) ids.push_back(job.id());
    return ids;
  }

  std::vector<std::string> Matching(const std::string& filter) {
    return Ids(jobs_.List(Parse<v1::ListJobsRequest>(filter), 0, 100).value());
  }

  JobStore& jobs_ = stores_.jobs();
};

TEST_F(JobStoreTest, AJobComesBackWithItsRecordAndUnderItsRequestKey) {
  ActiveJob active = Insert("id: 'j' name: 'first'", "key");
  active.record.set_turn(7);
  ASSERT_OK(jobs_.Save(active));
  EXPECT_EQ(jobs_.Get("j").value().record.turn(), 7);
  EXPECT_EQ(jobs_.FindByRequest("key").value().value().name(), "first");
  EXPECT_TRUE(absl::IsNotFound(jobs_.Get("other").status()));
}

TEST_F(JobStoreTest, JobsWithoutARequestKeyAreNeverTakenForRepeats) {
  Insert("id: 'one'");
  Insert("id: 'two'");
  EXPECT_FALSE(jobs_.FindByRequest("").value().has_value());
}

TEST_F(JobStoreTest, AFailedTransactionStoresNothingAndItsEventsAreSavedOnceLater) {
  ActiveJob active = Insert("id: 'j' state: QUEUED");
  active.job.set_state(v1::RUNNING);
  active.AddEvent(v1::Event::ATTEMPT_STARTED, "started");
  const auto write_and_fail = [](Database& transaction) {
    RETURN_IF_ERROR(transaction.Execute("INSERT INTO labels VALUES ('j', 'k', 'v')", {}));
    return absl::InternalError("planted");
  };
  EXPECT_FALSE(jobs_.SaveWith(active, SharedDatabase::WriteMode::kDurable, write_and_fail).ok());
  EXPECT_TRUE(active.is_dirty);
  EXPECT_EQ(jobs_.Get("j").value().job.state(), v1::QUEUED);
  EXPECT_THAT(Matching("labels { key: 'k' value: 'v' }"), IsEmpty());

  ASSERT_OK(jobs_.Save(active));
  ASSERT_OK(jobs_.Save(active));
  EXPECT_FALSE(active.is_dirty);
  EXPECT_EQ(jobs_.ListEvents("j", 0, 100).value().items.size(), 1);
  EXPECT_EQ(jobs_.CountEvents()[v1::Event::ATTEMPT_STARTED], 1);
}

TEST_F(JobStoreTest, AListMatchesAllOfItsFilters) {
  const std::string red = " labels { key: 'colour' value: 'red' }";
  const std::string big = " labels { key: 'size' value: 'big' }";
  Insert("id: 'a' team: 'x' state: QUEUED spec {" + red + big + "}");
  Insert("id: 'b' team: 'y' state: RUNNING spec {" + red + "}");
  Insert("id: 'c' team: 'x' state: FAILED spec { labels { key: 'colour' value: 'blue' } }");
  EXPECT_THAT(Matching(""), ElementsAre("c", "b", "a"));
  EXPECT_THAT(Matching("team: 'x'"), ElementsAre("c", "a"));
  EXPECT_THAT(Matching("states: [QUEUED, RUNNING]"), ElementsAre("b", "a"));
  EXPECT_THAT(Matching("states: [RUNNING, FAILED]"), ElementsAre("c", "b"));
  EXPECT_THAT(Matching(red), ElementsAre("b", "a"));
  EXPECT_THAT(Matching(red + big), ElementsAre("a"));
  EXPECT_THAT(Matching("team: 'y' states: QUEUED"), IsEmpty());
  EXPECT_EQ(jobs_.Unfinished().value().size(), 2);
  EXPECT_EQ((jobs_.CountJobs().value().at({"x", v1::FAILED})), 1);
}

TEST_F(JobStoreTest, ANewJobDoesNotShiftThePagesOfAList) {
  for (const char* job : {"id: 'a'", "id: 'b'", "id: 'c'"}) Insert(job);
  const ListPage<v1::Job> first = jobs_.List({}, 0, 2).value();
  EXPECT_THAT(Ids(first), ElementsAre("c", "b"));
  EXPECT_TRUE(first.more);
  Insert("id: 'd'");
  const ListPage<v1::Job> second = jobs_.List({}, first.cursor, 2).value();
  EXPECT_THAT(Ids(second), ElementsAre("a"));
  EXPECT_FALSE(second.more);
}

TEST_F(JobStoreTest, RetentionSparesUnfinishedRecentAndKeptJobs) {
  Insert("id: 'old' state: FAILED end_time { seconds: 10 }");
  Insert("id: 'borderline' state: CANCELLED end_time { seconds: 20 }");
  Insert("id: 'recent' state: SUCCEEDED end_time { seconds: 21 }");
  Insert("id: 'running' state: RUNNING");
  Insert("id: 'kept' state: FAILED spec { labels { key: 'keep' value: 'True' } }");
  EXPECT_THAT(jobs_.EndedBy(absl::FromUnixSeconds(20)).value(),
              UnorderedElementsAre("old", "borderline"));
}

TEST_F(JobStoreTest, ADeletedJobIsGoneAtOnceAndItsRowsInManyShortTransactions) {
  const ActiveJob active = Insert("id: 'j' state: FAILED inputs { digest: 'own' }", "key");
  v1::Report report;
  for (int step = 1; step <= 50'000; ++step) report.add_metrics()->set_step(step);
  ASSERT_OK(AddReport(active, 0, report));
  const int64_t pages = database_.Pragma("page_count").value();

  ASSERT_OK(jobs_.MarkDeleted("j"));
  EXPECT_TRUE(absl::IsNotFound(jobs_.Get("j").status()));
  EXPECT_THAT(Matching(""), IsEmpty());
  EXPECT_FALSE(jobs_.FindByRequest("key").value().has_value());
  EXPECT_THAT(stores_.PurgeSome().value().value().input_names, ElementsAre("own"));
  int transactions = 1;
  while (stores_.PurgeSome().value()) ++transactions;
  EXPECT_GE(transactions, 50);

  while (stores_.database().ShrinkSome().value()) continue;
  EXPECT_LT(database_.Pragma("page_count").value(), pages * 2 / 3);
}

TEST_F(JobStoreTest, ADatabaseOfALaterReleaseIsRefused) {
  ASSERT_OK(Migrate(database_));
  ASSERT_OK(database_.Script("PRAGMA user_version = 99"));
  EXPECT_TRUE(absl::IsFailedPrecondition(Migrate(database_)));
}

}  // namespace
}  // namespace lockstep
