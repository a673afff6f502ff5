#include "coordinator/cluster/scheduler.h"

#include <random>
#include <set>

#include "absl/log/globals.h"
#include "absl/strings/str_cat.h"
#include "common/spec/run_spec.h"
#include "coordinator/cluster/job_queue.h"
#include "coordinator/cluster/transitions.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using testing::HasSubstr;

// A queue of jobs whose attempts start at once, and end only when the test says so.
class SchedulerTest : public testing::Test {
 protected:
  SchedulerTest() { absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal); }

  void AddWorkers(int count, int slots) {
    for (int i = 0; i < count; ++i) {
      WorkerView& view = workers_.emplace_back();
      view.lease = absl::StrCat("w", workers_.size());
      view.worker.set_name(view.lease);
      view.worker.set_slots(slots);
      view.worker.set_device(v1::CPU);
      view.worker.set_numerics("n");
      for (int slot = 0; slot < slots; ++slot) view.free_slots.push_back(slot);
    }
  }

  ActiveJob& Submit(int ranks, int priority = 0, const std::string& team = "a",
                    bool shrinks = false, int tensor = 1) {
    ActiveJob& active = jobs_.emplace_back();
    active.record.set_turn(++turns_);
    active.job.set_id(absl::StrCat("j", turns_));
    active.job.set_team(team);
    active.job.mutable_spec()->set_priority(priority);
    v1::Run& run = *active.job.add_runs();
    run.set_state(v1::QUEUED);
    v1::MeshShape mesh;
    mesh.set_shard(ranks / tensor);
    mesh.set_tensor(tensor);
    *run.mutable_spec()->mutable_mesh() = WithAllAxes(mesh);
    if (!shrinks) *run.mutable_spec()->mutable_min_mesh() = mesh;
    jobs_.sort(IsAhead);
    Reschedule();
    return active;
  }

  void Reschedule() {
    Schedule(jobs_, workers_, teams_,
             [](ActiveJob& active, int run, const Dispatch& dispatch,
                std::span<const WorkerView> views) {
               AddAttempt(active, run, "attempt", 0, dispatch, views);
               active.record.mutable_attempts()->rbegin()->set_ready(true);
               return absl::OkStatus();
             });
  }

  static int Ranks(const ActiveJob& active) {
    return active.record.attempts().empty() ? 0 : RankCount(active.job.runs(0).mesh());
  }

  static bool IsPausing(const ActiveJob& active) {
    return Ranks(active) > 0 && !active.record.attempts(0).pause_reason().empty();
  }

  // Lets the paused attempts save and end, one at a time, and returns how many there were.
  int Settle() {
    for (int saves = 0;; ++saves) {
      const auto paused = std::ranges::find_if(jobs_, IsPausing);
      if (paused == jobs_.end() || saves > 1000) return saves;
      RetryOrFail(*paused, paused->record.attempts(0));
      paused->record.clear_attempts();
      Reschedule();
    }
  }

  void Finish(const ActiveJob& done) {
    jobs_.remove_if([&](const ActiveJob& active) { return &active == &done; });
    Reschedule();
  }

  std::list<ActiveJob> jobs_;
  std::vector<WorkerView> workers_;
  std::map<std::string, v1::Team> teams_;
  int turns_ = 0;
};

TEST_F(SchedulerTest, TheRunsOfAComparisonTakeTurnsAndMakeRoomForProbes) {
  AddWorkers(1, 2);
  ActiveJob& active = Submit(2, 0, "a", /*shrinks=*/true);
  const auto add_run = [&]() -> v1::Run& {
    v1::Run& run = *active.job.add_runs();
    *run.mutable_spec() = active.job.runs(0).spec();
    run.set_state(v1::QUEUED);
    return run;
  };
  // Lets the run that has the slots reach `step`, and returns which has them afterwards.
  const auto reach = [&](int step) {
    active.RunOf(active.record.attempts(0)).set_step(step);
    Reschedule();
    Settle();
    return active.record.attempts(0).run();
  };
  active.job.mutable_runs(0)->mutable_spec()->set_steps(5000);
  add_run();
  EXPECT_EQ(reach(99), 0);
  EXPECT_EQ(reach(100), 1);
  EXPECT_EQ(reach(999), 1);
  // The probe leaves a slot free, and yet no run shrinks into that.
  v1::Run& probe = add_run();
  probe.mutable_probe();
  probe.mutable_spec()->mutable_mesh()->set_shard(1);
  EXPECT_EQ(reach(999), 2);
  EXPECT_EQ(active.record.attempts_size(), 1);
}

TEST_F(SchedulerTest, AHigherPriorityTakesTheSlotsOfTheLastJobsAndNoMore) {
  AddWorkers(1, 4);
  const ActiveJob& first = Submit(2);
  const ActiveJob& second = Submit(1);
  const ActiveJob& third = Submit(1);
  const ActiveJob& urgent = Submit(1, 5);
  Reschedule();
  EXPECT_FALSE(IsPausing(first) || IsPausing(second));
  EXPECT_THAT(third.record.attempts(0).pause_reason(), HasSubstr("higher priority"));
  EXPECT_THAT(urgent.job.runs(0).waiting_reason(), HasSubstr("being cleared"));
  EXPECT_EQ(Settle(), 1);
  EXPECT_EQ(Ranks(urgent), 1);
  EXPECT_EQ(third.job.runs(0).failed_attempts(), 0);
  Finish(urgent);
  EXPECT_EQ(Ranks(third), 1);
}

TEST_F(SchedulerTest, NothingIsPausedForAJobThatWouldStillNotFit) {
  AddWorkers(1, 4);
  Submit(2, 9);
  const ActiveJob& low = Submit(2);
  EXPECT_THAT(Submit(3, 5).job.runs(0).waiting_reason(), HasSubstr("needs 3 CPU slots"));
  EXPECT_THAT(Submit(5, 99).job.runs(0).waiting_reason(), HasSubstr("workers have 4"));
  EXPECT_FALSE(IsPausing(low));
}

TEST_F(SchedulerTest, SmallJobsFillGapsButCannotStarveALargeOne) {
  AddWorkers(2, 2);
  const ActiveJob& early = Submit(1);
  const ActiveJob& large = Submit(4);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(Ranks(Submit(1)), 1);
  const ActiveJob& last = Submit(1);
  Finish(early);
  EXPECT_EQ(Ranks(last), 0) << "the slot that came free is kept";
  EXPECT_EQ(Settle(), 3);
  EXPECT_EQ(Ranks(large), 4);
}

TEST_F(SchedulerTest, APreemptedRunGoesOnInWhatIsLeftAndGrowsBack) {
  AddWorkers(1, 4);
  const ActiveJob& elastic = Submit(4, 0, "a", /*shrinks=*/true);
  const ActiveJob& urgent = Submit(3, 1);
  Settle();
  EXPECT_EQ(Ranks(elastic), 1);
  const ActiveJob& late = Submit(2);
  Finish(urgent);
  EXPECT_EQ(Settle(), 1);
  EXPECT_EQ(Ranks(elastic), 4);
  EXPECT_EQ(late.job.runs(0).attempts(), 0);
}

TEST_F(SchedulerTest, TwoShrunkRunsOfAJobDoNotTakeTurnsToGrow) {
  AddWorkers(1, 4);
  const ActiveJob& other = Submit(3);
  ActiveJob& both = Submit(3, 0, "a", /*shrinks=*/true);
  *both.job.add_runs() = both.job.runs(0);
  both.job.mutable_runs(1)->set_interruption("a rank died");
  Reschedule();
  ASSERT_EQ(RankCount(both.job.runs(1).mesh()), 1);
  both.job.mutable_runs(0)->set_interruption("a rank died");

  Finish(other);

  EXPECT_EQ(Ranks(both), 3);
  for (const v1::AttemptRecord& attempt : both.record.attempts())
    EXPECT_EQ(attempt.pause_reason(), "");
}

TEST_F(SchedulerTest, AWorkerOfRelease02GetsNoJobWithAFieldThatItWouldIgnore) {
  ActiveJob& tuning = Submit(1);
  tuning.job.mutable_runs(0)->mutable_spec()->mutable_model()->mutable_lora();
  AddWorkers(1, 2);
  workers_[0].worker.set_numerics("numerics 2, LibTorch 2.10.0, GenuineIntel AVX2");
  EXPECT_EQ(Ranks(Submit(1)), 1);
  EXPECT_THAT(tuning.job.runs(0).waiting_reason(), HasSubstr("release 0.2 cannot run it"));
  AddWorkers(1, 1);
  Reschedule();
  EXPECT_EQ(Ranks(tuning), 1);
}

TEST_F(SchedulerTest, AQuotaHoldsBackOneTeamAndKeepsItsOrder) {
  AddWorkers(1, 8);
  teams_["a"].set_quota(3);
  const ActiveJob& first = Submit(2);
  const ActiveJob& second = Submit(3);
  const ActiveJob& third = Submit(1);
  EXPECT_THAT(second.job.runs(0).waiting_reason(),
              HasSubstr("team a has a quota of 3, and holds 2"));
  EXPECT_THAT(Submit(4).job.runs(0).waiting_reason(), HasSubstr("an admin can raise"));
  const ActiveJob& other = Submit(4, 0, "b");
  EXPECT_EQ(Ranks(third), 1);
  Finish(first);
  EXPECT_EQ(Settle(), 1);
  EXPECT_EQ(Ranks(second), 3);
  EXPECT_EQ(Ranks(third), 0);
  EXPECT_EQ(Ranks(other), 4);
}

TEST_F(SchedulerTest, RandomQueuesKeepTheOrderTheQuotasAndTheTensorGroups) {
  AddWorkers(3, 4);
  teams_["a"].set_quota(8);
  int saves = 0;
  for (int seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](size_t limit) { return static_cast<int>(random() % limit); };
    jobs_.clear();
    for (int turn = 0; turn < 30; ++turn) {
      const int tensor = 1 + below(2);
      if (below(3) > 0 || jobs_.empty()) {
        Submit(tensor * (1 + below(4)), below(3), below(2) == 0 ? "a" : "b", below(2) == 0, tensor);
      } else {
        Finish(*std::next(jobs_.begin(), below(jobs_.size())));
      }
      const bool settles = below(2) == 0;
      if (settles) saves += Settle();
      std::set<std::pair<std::string, int>> slots;
      int of_a = 0;
      for (const ActiveJob& active : jobs_) {
        ASSERT_FALSE(settles && IsPausing(active)) << "seed " << seed << " never settles";
        if (active.job.team() == "a") of_a += Ranks(active);
        if (Ranks(active) == 0) {
          ASSERT_NE(active.job.runs(0).waiting_reason(), "") << seed;
          continue;
        }
        for (const auto& part : active.record.attempts(0).parts()) {
          ASSERT_EQ(part.ranks_size() % active.job.runs(0).mesh().tensor(), 0) << seed;
          for (const auto& rank : part.ranks())
            ASSERT_TRUE(slots.emplace(part.lease_id(), rank.slot()).second) << seed;
        }
      }
      ASSERT_LE(of_a, 8) << seed;
      if (!settles || jobs_.empty()) continue;
      const ActiveJob& head = jobs_.front();
      ASSERT_EQ(Ranks(head), RankCount(head.job.runs(0).spec().mesh())) << seed;
    }
  }
  EXPECT_GT(saves, 1000);
}

}  // namespace
}  // namespace lockstep
