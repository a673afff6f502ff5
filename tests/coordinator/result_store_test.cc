#include "coordinator/store/result_store.h"

#include "gmock/gmock.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class ResultStoreTest : public TestWithStores {
 protected:
  void Report(int run, const std::string& report) {
    ASSERT_OK(AddReport(job_, run, Parse<v1::Report>(report)));
  }

  std::vector<int> StepsWithMetrics(int run) {
    const ListPage<v1::StepMetrics> page = results_.ListMetrics("j", run, 0, 100).value();
    std::vector<int> steps;
    for (const v1::StepMetrics& metrics : page.items) steps.push_back(metrics.step());
    return steps;
  }

  ResultStore& results_ = stores_.results();
  ActiveJob job_ = Insert("id: 'j'");
};

TEST_F(ResultStoreTest, ARewindForgetsOnlyWhatItsRunWillReportAgain) {
  for (const int run : {0, 1}) {
    Report(run, R"(metrics { step: 1 } metrics { step: 2 } metrics { step: 3 }
                   observations { step: 2 subjects { phase: LOSS } fingerprints: 1 norms: 1 }
                   observations { step: 3 fingerprints: 2 norms: 2 } memory { stage: 0 }
                   traces { rank: 0 } timelines { rank: 0 } logs { text: "hello" })");
  }
  ASSERT_OK(Rewind(job_, 0, 2));
  EXPECT_THAT(StepsWithMetrics(0), ElementsAre(1, 2));
  EXPECT_TRUE(stores_.steps().Get("j", 0, 2).value().has_value());
  EXPECT_FALSE(stores_.steps().Get("j", 0, 3).value().has_value());
  EXPECT_FALSE(results_.GetMemory("j", 0, 0).value().has_value());
  EXPECT_THAT(results_.GetOperatorTraces("j", 0).value(), IsEmpty());
  EXPECT_TRUE(results_.GetTimeline("j", 0, 0).value().has_value());
  EXPECT_EQ(results_.ListLogs("j", 0, 100).value().items.size(), 2);

  EXPECT_THAT(StepsWithMetrics(1), ElementsAre(1, 2, 3));
  EXPECT_TRUE(results_.GetMemory("j", 1, 0).value().has_value());
  EXPECT_EQ(results_.GetOperatorTraces("j", 1).value().size(), 1);
}

TEST_F(ResultStoreTest, AReportIsStoredOnceAndOnlyWhileItsAttemptIsTheLatest) {
  const auto report = Parse<v1::Report>("metrics { step: 1 } logs { text: 'hello' }");
  ASSERT_OK(stores_.RewindRun(job_, 0, "first", 0));
  ASSERT_OK(stores_.AddReport({job_.job, 0, "first", "lease", 1}, report));
  ASSERT_OK(stores_.AddReport({job_.job, 0, "first", "lease", 1}, report));
  EXPECT_EQ(results_.ListLogs("j", 0, 100).value().items.size(), 1);

  ASSERT_OK(stores_.RewindRun(job_, 0, "second", 0));
  ASSERT_OK(stores_.AddReport({job_.job, 0, "first", "lease", 2}, report));
  EXPECT_THAT(StepsWithMetrics(0), IsEmpty());
}

TEST_F(ResultStoreTest, TheMedianOfAnEvenNumberOfStepsLiesBetweenTheMiddleTwo) {
  EXPECT_EQ(results_.MedianStepSeconds("j", 0).value(), 0);
  Report(0, R"(metrics { step: 1 step_seconds: 9 } metrics { step: 2 step_seconds: 1 }
               metrics { step: 3 step_seconds: 2 })");
  EXPECT_EQ(results_.MedianStepSeconds("j", 0).value(), 2);
  Report(0, "metrics { step: 4 step_seconds: 3 }");
  EXPECT_EQ(results_.MedianStepSeconds("j", 0).value(), 2.5);
}

TEST_F(ResultStoreTest, ALogCanBeFollowedFromTheCursorOfItsLastPage) {
  Report(0, "logs { text: 'first' }");
  const int64_t cursor = results_.ListLogs("j", 0, 100).value().cursor;
  EXPECT_EQ(results_.ListLogs("j", cursor, 100).value().cursor, cursor);
  Report(1, "logs { text: 'second' }");
  const ListPage<v1::LogLine> page = results_.ListLogs("j", cursor, 100).value();
  ASSERT_EQ(page.items.size(), 1);
  EXPECT_EQ(page.items[0].text(), "second");
  EXPECT_EQ(page.items[0].run(), "b");
}

TEST_F(ResultStoreTest, APageOfLongLinesFitsAClientsMessageLimit) {
  v1::Report report;
  for (int line = 0; line < 5; ++line) report.add_logs()->set_text(std::string(900'000, 'x'));
  ASSERT_OK(AddReport(job_, 0, report));
  // The third line takes the page past 2 MiB, and a fifth would take it past gRPC's 4 MiB.
  const ListPage<v1::LogLine> page = results_.ListLogs("j", 0, 100).value();
  EXPECT_EQ(page.items.size(), 3);
  EXPECT_TRUE(page.more);
  EXPECT_EQ(results_.ListLogs("j", page.cursor, 100).value().items.size(), 2);
}

TEST_F(ResultStoreTest, ResultsGoWithTheirJob) {
  Report(0, "metrics { step: 1 } logs { text: 'hello' }");
  Delete("j");
  EXPECT_THAT(StepsWithMetrics(0), IsEmpty());
  EXPECT_THAT(results_.ListLogs("j", 0, 100).value().items, IsEmpty());
}

}  // namespace
}  // namespace lockstep
