// Tests the comparison of runs as their steps arrive, and the verdicts that follow from it.
#include "coordinator/store/step_store.h"

#include <array>
#include <random>

#include "gmock/gmock.h"
#include "tests/coordinator/fake_comparison.h"

namespace lockstep {
namespace {

class StepStoreTest : public TestWithComparison {
 protected:
  static constexpr int kSteps = 400;

  void SubmitLong() { Submit("mesh { shard: 2 } cut { data: 2 }", "steps: 400 cut { data: 2 }"); }

  // Reports the steps `first` to `last` of a run. Only an attempt's first step names its tensors.
  void Take(int run, int first, int last, bool is_new_attempt, const Deviation& deviation) {
    v1::Report report;
    for (int number = first; number <= last; ++number) {
      FakeStep step(number);
      deviation(step);
      v1::Observation& observation = *report.add_observations() = step.Observation();
      if (number > 1 && !(is_new_attempt && number == first)) observation.clear_subjects();
    }
    ASSERT_OK(AddReport(active_, run, report));
  }

  // The replays fail, so the verdict rests on what the store has kept.
  void Judge() {
    EndRuns();
    for (const std::string& replay : Queued()) Fail(replay, "no worker");
  }

  void EndRuns() {
    for (v1::Run& run : *active_.job.mutable_runs()) {
      run.set_state(v1::SUCCEEDED);
      *run.mutable_mesh() = run.spec().mesh();
    }
    ASSERT_OK(AdvanceVerdicts(active_, stores_));
  }

  // A step of which nothing but the digest is kept while the runs agree.
  int PlainStep(int from) const {
    while (IsKeptWhole(active_.job, 0, from)) ++from;
    return from;
  }
};

TEST_F(StepStoreTest, RunsThatAgreeLeaveOnlyDigestsBetweenTheirSketchedSteps) {
  SubmitLong();
  Take(0, 0, kSteps, true, Sound);
  Take(1, 0, kSteps, true, Sound);
  Judge();
  EXPECT_EQ(candidate().verdict(), v1::IDENTICAL);
  const auto whole = stores_.database().ReadTexts("SELECT step FROM observations", {}).value();
  EXPECT_LT(whole.size(), kSteps);
  EXPECT_TRUE(std::filesystem::is_empty(state_ / "steps" / active_.job.id()));
}

// The runs advance in random bursts, and restart from random steps. An attempt may have a passing
// fault, as of a device, which its restart repairs. The candidate may also have a lasting one.
TEST_F(StepStoreTest, TheFirstDifferenceIsThatOfTheLastAttemptsInAnyOrderOfArrival) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int count) { return static_cast<int>(random() % count); };
    SubmitLong();
    const int lasting = seed % 3 == 0 ? kSteps + 1 : 1 + below(kSteps);
    std::array<int, 2> next = {0, 0};
    for (const int run : {0, 1}) ASSERT_OK(Rewind(active_, run, 0));
    while (std::ranges::min(next) <= kSteps) {
      const int run = next[0] > kSteps ? 1 : next[1] > kSteps ? 0 : below(2);
      const int last = std::min(kSteps, next.at(run) + below(80));
      const bool restarts = next.at(run) > 1 && below(4) == 0;
      if (restarts) {
        Take(run, next.at(run), last, false, Scaled(next.at(run) + below(40), v1::LOSS, 3));
        next.at(run) -= below(std::min(next.at(run) - 1, 30));
        ASSERT_OK(Rewind(active_, run, next.at(run) - 1));
      }
      Take(run, next.at(run), last, restarts, run == 0 ? Sound : GradientOff(0.5, lasting));
      next.at(run) = last + 1;
    }
    EndRuns();
    if (lasting > kSteps) {
      EXPECT_EQ(candidate().verdict(), v1::IDENTICAL);
      continue;
    }
    Finish("c/replay", GradientOff(0.5, lasting));
    Finish("c/replay of the reference");
    EXPECT_EQ(Where(), absl::StrCat(lasting, " GRADIENT b"));
  }
}

TEST_F(StepStoreTest, ReplaysNameTheTensorIfTheSpoolIsLost) {
  SubmitLong();
  const int step = PlainStep(300);
  Take(0, 0, kSteps, true, Sound);
  stores_.steps().spool().EraseJob(active_.job.id());
  Take(1, 0, kSteps, true, GradientOff(0.5, step));
  EndRuns();
  Finish("c/replay", GradientOff(0.5, step));
  Finish("c/replay of the reference");
  EXPECT_EQ(Where(), absl::StrCat(step, " GRADIENT b"));
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
}

TEST_F(StepStoreTest, TensorsThatSwapTheirValuesAreADifference) {
  SubmitLong();
  const int number = PlainStep(300);
  Take(0, 0, kSteps, true, Sound);
  Take(1, 0, kSteps, true, [&](FakeStep& step) {
    if (step.number == number) std::swap(step.tensors[2].values, step.tensors[3].values);
  });
  Judge();
  EXPECT_EQ(Where(), absl::StrCat(number, " GRADIENT b"));
}

}  // namespace
}  // namespace lockstep
