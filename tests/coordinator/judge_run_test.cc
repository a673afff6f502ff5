// The verdicts on candidates that Lockstep trains, and the probes that are planned for them.
#include "coordinator/verdict/comparison.h"
#include "coordinator/verdict/probes.h"
#include "gmock/gmock.h"
#include "tests/coordinator/fake_comparison.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// The candidate does the reference's arithmetic on two ranks.
class SameArithmeticTest : public TestWithComparison {
 protected:
  SameArithmeticTest() { Submit("mesh { shard: 2 }"); }

  // Finishes both runs and both replays. The last two arguments are the replays' operator traces.
  void Diverge(const Deviation& fault, const std::string& theirs = "",
               const std::string& ours = "") {
    Finish("reference");
    Finish("c", fault);
    Finish("c/replay", fault, theirs);
    Finish("c/replay of the reference", Sound, ours);
    EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  }
};

TEST_F(SameArithmeticTest, EqualBitsAreIdenticalOnceBothRunsHaveEnded) {
  Finish("c");
  EXPECT_FALSE(candidate().verdict());
  Finish("reference");
  EXPECT_EQ(candidate().verdict(), v1::IDENTICAL);
  EXPECT_FALSE(candidate().has_first_difference());
  EXPECT_THAT(Queued(), IsEmpty());
  ASSERT_EQ(active_.events.size(), 1);
  EXPECT_EQ(active_.events[0].kind(), v1::Event::VERDICT_GIVEN);
}

TEST_F(SameArithmeticTest, FinalStatesThatDifferAreNeverIdentical) {
  Train("reference");
  Train("c");
  RunNamed("c").set_fingerprint("another");
  EXPECT_TRUE(absl::IsDataLoss(AdvanceVerdicts(active_, stores_)));
  EXPECT_FALSE(candidate().verdict());
}

TEST_F(SameArithmeticTest, ACancelledJobGetsNoProbe) {
  active_.job.set_cancel_requested(true);
  Finish("reference");
  Finish("c", GradientOff(1));
  EXPECT_THAT(Queued(), IsEmpty());
}

TEST_F(SameArithmeticTest, OneBitIsReplayedUpToItsStepWithTheCandidateFirst) {
  const Deviation fault = GradientOff(1e-15, /*from=*/3);
  Finish("reference");
  Finish("c", fault);
  ASSERT_THAT(Queued(), ElementsAre("c/replay"));
  const v1::Run& replay = RunNamed("c/replay");
  EXPECT_EQ(replay.probe().kind(), v1::Probe::REPLAY);
  EXPECT_EQ(replay.probe().tensor(), "b");
  EXPECT_EQ(replay.spec().steps(), 3);
  EXPECT_EQ(replay.spec().precision(), v1::JobSpec::FP32);
  EXPECT_EQ(replay.spec().mesh().shard(), 2);

  Finish("c/replay", fault, "traces { parts { piece { tensor: 'b' offset: 1 length: 1 } } }");
  ASSERT_THAT(Queued(), ElementsAre("c/replay of the reference"));
  const v1::Run& second = RunNamed("c/replay of the reference");
  EXPECT_EQ(second.spec().mesh().shard(), 1);
  ASSERT_EQ(second.probe().pieces_size(), 1);
  EXPECT_EQ(second.probe().pieces(0).offset(), 1);
  EXPECT_FALSE(candidate().verdict());

  Finish("c/replay of the reference");
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(Where(), "3 GRADIENT b");
  EXPECT_THAT(difference().explanation(), HasSubstr("how the gradients are summed"));
}

TEST_F(SameArithmeticTest, OtherSamplesNeedNoReplay) {
  Finish("reference");
  Finish("c", Scaled(2, v1::BATCH, 5));
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(Where(), "2 BATCH x");
  EXPECT_EQ(difference().pattern(), v1::Difference::DIFFERENT_SAMPLES);
  EXPECT_THAT(Queued(), IsEmpty());
}

TEST_F(SameArithmeticTest, GradientsThatAreDividedTwiceShowAConstantRatio) {
  Diverge(Scaled(1, v1::GRADIENT, 0.5));
  EXPECT_EQ(difference().pattern(), v1::Difference::CONSTANT_RATIO);
  EXPECT_EQ(difference().ratio(), 0.5);
}

TEST_F(SameArithmeticTest, TheReplaysNameTheOperatorAndTheRank) {
  const std::string linear = "stages { operator { name: 'aten::linear' module: 'up' } }";
  const auto entry = [](int row, int bits) {
    return absl::StrCat("entries { pass: FORWARD first_row: ", row, " fingerprint: ", bits, " }");
  };
  Diverge(Scaled(2, v1::LOSS, 1.5),
          "traces { " + linear + entry(0, 7) + "} traces { rank: 1 " + entry(6, 9) + "}",
          "traces { " + linear + entry(0, 7) + entry(6, 8) + "}");
  EXPECT_EQ(difference().operator_().name(), "aten::linear");
  EXPECT_EQ(difference().pattern(), v1::Difference::ONE_SHARD);
  EXPECT_EQ(difference().rank(), 1);
}

TEST_F(SameArithmeticTest, AStaleShardIsNamedByItsRank) {
  Diverge(Scaled(2, v1::PARAMETER, 1.5),
          "traces { parts { fingerprint: 1 } } traces { rank: 1 parts { fingerprint: 3 } }",
          "traces { parts { fingerprint: 1 } parts { fingerprint: 2 } }");
  EXPECT_EQ(difference().pattern(), v1::Difference::ONE_SHARD);
  EXPECT_EQ(difference().rank(), 1);
  EXPECT_THAT(difference().explanation(), HasSubstr("the optimizer's update"));
}

TEST_F(SameArithmeticTest, ALossThatWeighsMicroBatchesAlikeIsAMeanOfMeans) {
  // Three targets with a mean loss of 1 and one with 5 give the reference's 2, and not 3.
  Diverge(Scaled(1, v1::LOSS, 1.5), R"(traces { tile_losses { key: 0 value: 1 } }
                                       traces { rank: 1 tile_losses { key: 6 value: 5 } })");
  EXPECT_EQ(difference().pattern(), v1::Difference::MEAN_OF_MEANS);
}

TEST_F(SameArithmeticTest, ADifferenceThatDoesNotComeBackPointsAtTheDevicesOfItsRun) {
  for (const std::string flaky : {"c", "reference"}) {
    Submit("mesh { shard: 2 }");
    for (const std::string run : {"c", "reference"})
      Finish(run, run == flaky ? GradientOff(1e-7) : Sound);
    Finish("c/replay");
    Finish("c/replay of the reference");
    EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
    EXPECT_EQ(difference().pattern(), v1::Difference::NOT_REPRODUCED);
    EXPECT_THAT(difference().explanation(), HasSubstr("a device of run " + flaky));
  }
}

TEST_F(SameArithmeticTest, AReplayThatFailsCostsOnlyTheOperatorsName) {
  Finish("reference");
  Finish("c", Scaled(1, v1::GRADIENT, 4));
  Fail("c/replay", "out of memory");
  EXPECT_THAT(Queued(), IsEmpty());
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(difference().pattern(), v1::Difference::CONSTANT_RATIO);
  EXPECT_THAT(difference().explanation(), HasSubstr("c/replay failed: out of memory"));
}

TEST_F(SameArithmeticTest, RunsThatTheJobMakesDifferentAreSaidToBe) {
  Submit("seed: 7");
  Finish("reference");
  Finish("c", Scaled(0, v1::INITIAL_STATE, 2));
  EXPECT_EQ(Where(), "0 INITIAL_STATE w");
  EXPECT_EQ(difference().pattern(), v1::Difference::BY_CONSTRUCTION);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("by construction (seed)"));
}

TEST_F(SameArithmeticTest, AnotherLearningRateGetsOneSentence) {
  Submit("optimizer { sgd { lr: 0.2 } }");
  Diverge(Scaled(1, v1::PARAMETER, 1.5));
  EXPECT_EQ(candidate().verdict_reason(),
            "The job asks for runs that differ by construction (optimizer).");
  EXPECT_EQ(difference().pattern(), v1::Difference::BY_CONSTRUCTION);
  EXPECT_EQ(difference().explanation(), "");
}

TEST_F(SameArithmeticTest, ASettingThatCannotHaveCausedTheDifferenceDoesNotExcuseIt) {
  for (const char* setting : {"optimizer { sgd { lr: 0.2 } }", "steps: 3"}) {
    Submit(setting);
    Diverge(Scaled(1, v1::LOSS, 1.5));
    EXPECT_EQ(candidate().verdict_reason(),
              "The runs round alike, so rounding cannot explain a difference.");
    EXPECT_THAT(difference().explanation(), HasSubstr("look at the loss"));
  }
}

TEST_F(SameArithmeticTest, AResumeUnderOtherNumericsIsJudgedByTwins) {
  active_.record.set_mixes_numerics(true);
  Finish("reference");
  Finish("c", GradientOff(1e-7));
  Finish("reference/twin");
  Finish("c/twin");
  EXPECT_EQ(candidate().verdict(), v1::EQUIVALENT);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("(numerics)"));
}

// The runs do the same arithmetic, and are far from their ends.
class EarlyVerdictTest : public TestWithComparison {
 protected:
  EarlyVerdictTest() { Submit("mesh { shard: 2 }", "steps: 5000"); }

  void Advance() { ASSERT_OK(AdvanceVerdicts(active_, stores_)); }

  const Deviation fault_ = GradientOff(1e-3, /*from=*/7);
};

TEST_F(EarlyVerdictTest, ADifferenceThatTheReplaysRepeatIsToldWhileTheRunsTrain) {
  TrainUpTo(9, "c", fault_);
  TrainUpTo(6, "reference");
  Advance();
  EXPECT_THAT(Queued(), IsEmpty());
  TrainUpTo(7, "reference");
  Advance();
  Finish("c/replay", fault_);
  Finish("c/replay of the reference");
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(Where(), "7 GRADIENT b");
}

TEST_F(EarlyVerdictTest, ADifferenceThatTheyDoNotRepeatWaitsUntilNoRestartCanUndoIt) {
  TrainUpTo(9, "c", fault_);
  TrainUpTo(9, "reference");
  Advance();
  Finish("c/replay");
  Finish("c/replay of the reference");
  Save("reference", 8);
  Advance();
  EXPECT_FALSE(candidate().verdict());
  Save("c", 7);
  Advance();
  EXPECT_EQ(difference().pattern(), v1::Difference::NOT_REPRODUCED);
}

TEST_F(EarlyVerdictTest, ADifferenceThatARestartUndoesIsForgottenAndALaterOneGetsItsOwnReplays) {
  TrainUpTo(9, "c", fault_);
  TrainUpTo(12, "reference");
  Advance();
  Finish("c/replay");
  Finish("c/replay of the reference");
  const Deviation later = GradientOff(1e-3, /*from=*/11);
  TrainUpTo(12, "c", later);
  Advance();
  Finish("c/replay 2", later);
  Finish("c/replay 2 of the reference");
  EXPECT_EQ(Where(), "11 GRADIENT b");
  EXPECT_FALSE(difference().pattern());
}

TEST_F(EarlyVerdictTest, AnAuditGetsItsChanceToUndoTheDifference) {
  Submit("audit { every: 10 }", "steps: 5000");
  TrainUpTo(9, "c", fault_);
  TrainUpTo(9, "reference");
  Advance();
  EXPECT_THAT(Queued(), IsEmpty());
}

TEST_F(EarlyVerdictTest, BothReplaysStartFromTheNewestCheckpointBeforeTheStepWhichIsKept) {
  TrainUpTo(12, "reference");
  Save("reference", 6);
  Save("reference", 12);
  TrainUpTo(4, "c");
  Save("c", 4);
  TrainUpTo(12, "c", fault_);
  Save("c", 7);
  Save("c", 12);
  Advance();
  Finish("c/replay", fault_);
  for (const char* name : {"c/replay", "c/replay of the reference"}) {
    EXPECT_EQ(RunNamed(name).probe().start().run(), 1);
    EXPECT_EQ(RunNamed(name).probe().start().step(), 4);
  }
  Finish("c/replay of the reference");
  Save("c", 13);
  EXPECT_EQ(stores_.checkpoints().NewestStep(active_.job.id(), 1, 13).value(), 0);
}

TEST_F(EarlyVerdictTest, ACandidateThatFailsAfterADifferenceIsDiverged) {
  TrainUpTo(8, "c", fault_);
  Fail("c", "the loss is not finite");
  EXPECT_FALSE(candidate().verdict());
  TrainUpTo(7, "reference");
  Advance();
  Finish("c/replay", fault_);
  Finish("c/replay of the reference");
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
}

TEST_F(EarlyVerdictTest, OneThatFailsWithNoneIsInconclusiveOnceTheReferenceHasTakenThatStep) {
  TrainUpTo(8, "reference");
  TrainUpTo(8, "c");
  Fail("c", "rank 1 crashed");
  EXPECT_FALSE(candidate().verdict());
  TrainUpTo(9, "reference");
  Advance();
  EXPECT_EQ(candidate().verdict(), v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("rank 1 crashed"));
}

TEST_F(EarlyVerdictTest, TwinsThatAgreeLeaveTheVerdictOpenWhileTheRunsTrain) {
  Submit("cut { data: 3 }", "steps: 5000");
  TrainUpTo(2, "reference");
  TrainUpTo(2, "c", GradientOff(1e-6));
  Advance();
  Finish("reference/twin");
  Finish("c/twin");
  EXPECT_FALSE(candidate().verdict());
  Fail("c", "the loss is not finite");
  TrainUpTo(3, "reference");
  Advance();
  EXPECT_EQ(candidate().verdict(), v1::INCONCLUSIVE);
  EXPECT_EQ(Where(), "1 GRADIENT b");
}

// The candidate has another cut, and its gradient "b" is off by fp32's rounding.
class TwinTest : public TestWithComparison {
 protected:
  void RoundDifferently(const std::string& changes = "") {
    Submit("cut { data: 3 }", changes);
    Finish("reference");
    Finish("c", GradientOff(1e-6));
  }

  void FinishTwins(const Deviation& of_candidate) {
    Finish("reference/twin");
    Finish("c/twin", of_candidate);
  }

  void FinishLateTwins(const Deviation& of_candidate) {
    Finish("reference/late twin");
    Finish("c/late twin", of_candidate);
  }
};

TEST_F(TwinTest, EqualBitsNeedNoTwinWhateverTheCut) {
  Submit("cut { data: 3 }");
  Finish("reference");
  Finish("c");
  EXPECT_EQ(candidate().verdict(), v1::IDENTICAL);
  EXPECT_THAT(Queued(), IsEmpty());
}

TEST_F(TwinTest, ATwinRepeatsTwentyStepsInFp64OnTheMeshThatTheRunHad) {
  Submit("cut { data: 4 } mesh { shard: 3 }", "steps: 30 audit { every: 2 }");
  Finish("reference");
  *RunNamed("c").mutable_mesh() = Parse<v1::MeshShape>("shard: 2");
  Finish("c", GradientOff(1e-6));
  ASSERT_THAT(Queued(), ElementsAre("reference/twin", "c/twin"));
  EXPECT_TRUE(active_.is_dirty);
  EXPECT_EQ(RunNamed("c/twin").probe().kind(), v1::Probe::TWIN);
  const v1::JobSpec& twin = RunNamed("c/twin").spec();
  EXPECT_EQ(twin.precision(), v1::JobSpec::FP64);
  EXPECT_EQ(twin.steps(), 20);
  EXPECT_EQ(twin.optimizer().schedule().total_steps(), 30);
  EXPECT_EQ(twin.cut().data(), 4);
  EXPECT_EQ(twin.mesh().shard(), 2);
  EXPECT_EQ(twin.min_mesh().shard(), 2);
  EXPECT_FALSE(twin.has_audit());
}

TEST_F(TwinTest, TwinsThatAgreeAreEquivalentAndTheDriftIsShownButNotJudged) {
  RoundDifferently("steps: 30");
  FinishTwins(GradientOff(9e-9));
  FinishLateTwins(Sound);
  EXPECT_THAT(candidate().twin().single_steps(), ElementsAre(21, 22, 23, 25, 26, 27, 28, 30));
  EXPECT_EQ(candidate().smallest_visible_fault(), 1e-8);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("a relative error of 1.0e-08"));
  EXPECT_EQ(candidate().verdict(), v1::EQUIVALENT);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("round differently (cut)"));
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("over steps 1 to 20."));
  EXPECT_NEAR(candidate().twin().worst_distance(), 9e-9 * 5 / 5.013, 1e-14);
  EXPECT_NEAR(candidate().drift(), 1e-6 * 5 / 5.013, 1e-12);
  EXPECT_EQ(Where(), "1 GRADIENT b");
  const v1::Distances of_twins = DistancesOf(active_.job, 1, /*of_twins=*/true, stores_).value();
  EXPECT_NEAR(of_twins.rows(0).distances(0), 9e-9 * 5 / 5.013, 1e-14);
}

TEST_F(TwinTest, AllCandidatesShareTheReferencesTwin) {
  RoundDifferently("compare { candidates { name: 'd' precision: BF16 } }");
  Finish("d", GradientOff(1e-2));
  EXPECT_THAT(Queued(), ElementsAre("reference/twin", "c/twin", "d/twin"));
  Finish("d/twin");
  Finish("reference/twin");
  EXPECT_EQ(RunNamed("d").verdict(), v1::EQUIVALENT);
  EXPECT_FALSE(candidate().verdict());
}

TEST_F(TwinTest, RequireIdenticalTakesNoLess) {
  RoundDifferently("compare { require: IDENTICAL }");
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_THAT(Queued(), IsEmpty());
}

TEST_F(TwinTest, ATwinThatFailsLeavesTheVerdictOpen) {
  RoundDifferently();
  Finish("reference/twin");
  Fail("c/twin", "out of memory");
  EXPECT_EQ(candidate().verdict(), v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("c/twin failed: out of memory"));
}

TEST_F(TwinTest, ADifferenceInFp64CountsOnceTheNudgedTwinHasStayedFarCloser) {
  const Deviation fault = GradientOff(2e-8, /*from=*/2);
  RoundDifferently();
  FinishTwins(fault);
  ASSERT_THAT(Queued(), ElementsAre("reference/nudged twin"));
  EXPECT_EQ(RunNamed("reference/nudged twin").probe().kind(), v1::Probe::NUDGED_TWIN);
  Finish("reference/nudged twin", GradientOff(1.5e-11));
  ASSERT_THAT(Queued(), ElementsAre("c/replay"));
  EXPECT_EQ(RunNamed("c/replay").spec().precision(), v1::JobSpec::FP64);
  Finish("c/replay", fault);
  Finish("c/replay of the reference");
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(Where(), "2 GRADIENT b");
  EXPECT_FALSE(difference().pattern());
}

TEST_F(TwinTest, AFaultThatBeginsLateIsFoundAndReplayedInOneStep) {
  const Deviation fault = GradientOff(1e-6, /*from=*/55);
  RoundDifferently("steps: 100");
  FinishTwins(fault);
  EXPECT_EQ(RunNamed("c/late twin").probe().start().run(), kReferenceRun);
  EXPECT_EQ(RunNamed("c/late twin").probe().start().step(), 100);
  FinishLateTwins(fault);
  Finish("reference/nudged late twin");
  EXPECT_THAT(RunNamed("c/replay").probe().single_steps(), ElementsAre(60));
  Finish("c/replay", fault);
  Finish("c/replay of the reference");
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(Where(), "60 GRADIENT b");
}

TEST_F(TwinTest, AJobOfRelease02GetsNoLateTwin) {
  RoundDifferently("steps: 30");
  RunNamed("reference").set_numerics("numerics 2, an older release");
  FinishTwins(Sound);
  EXPECT_EQ(candidate().verdict(), v1::EQUIVALENT);
}

TEST_F(TwinTest, WithoutTheReferencesCheckpointTheVerdictSaysThatItCoversNoLateStep) {
  RoundDifferently("steps: 30");
  FinishTwins(Sound);
  Fail("reference/late twin", "a shard is damaged");
  Fail("c/late twin", "a shard is damaged");
  EXPECT_EQ(candidate().verdict(), v1::EQUIVALENT);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("No later step was judged"));
}

TEST_F(TwinTest, ATwinThatFailsAfterItHasDifferedStillShowsTheFault) {
  RoundDifferently();
  Finish("reference/twin");
  TrainUpTo(2, "c/twin", GradientOff(1));
  Fail("c/twin", "the loss is not finite");
  while (!Queued().empty()) Finish(Queued()[0]);
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
}

TEST_F(TwinTest, StepsInWhichTrainingHasAmplifiedRoundingAreTakenAlone) {
  RoundDifferently();
  FinishTwins(GradientOff(2e-8, /*from=*/3));
  Finish("reference/nudged twin", GradientOff(3e-11, /*from=*/3));
  FinishLateTwins(GradientOff(2e-8, /*from=*/4));
  Finish("reference/nudged late twin", GradientOff(1e-10));
  EXPECT_THAT(candidate().twin().single_steps(), ElementsAre(3, 4));
  EXPECT_NEAR(candidate().smallest_visible_fault(), 1e-7, 1e-9);
  EXPECT_EQ(candidate().verdict(), v1::EQUIVALENT);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("steps 1 to 2, after which training"));
}

TEST_F(TwinTest, RoundingThatIsAmplifiedWithinOneStepIsInconclusive) {
  RoundDifferently();
  FinishTwins(GradientOff(2e-8));
  Finish("reference/nudged twin", GradientOff(3e-11));
  FinishLateTwins(GradientOff(1e-5));
  Finish("reference/nudged late twin", GradientOff(1e-6));
  EXPECT_EQ(candidate().verdict(), v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("within one step"));
}

TEST_F(TwinTest, OtherSamplesAreFoundEvenAfterTheTwinsLastStep) {
  Submit("cut { data: 3 }", "steps: 30");
  Finish("reference");
  Finish("c", Scaled(25, v1::BATCH, 2));
  FinishTwins(Sound);
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(Where(), "25 BATCH x");
}

TEST_F(TwinTest, AnFp64CandidateMayReadItsSamplesWithOtherBits) {
  Submit("precision: FP64");
  Finish("reference", Scaled(1, v1::BATCH, 1 + 1e-7));
  Finish("c");
  FinishTwins(Sound);
  EXPECT_EQ(candidate().verdict(), v1::EQUIVALENT);
}

TEST_F(TwinTest, AModelThatDependsOnTheCutDiffersByConstruction) {
  const Deviation other_statistics = Scaled(1, v1::LOSS, 1.02);
  RoundDifferently();
  RunNamed("c").set_cut_dependence("batch norm is not synchronised");
  FinishTwins(other_statistics);
  Finish("reference/nudged twin");
  Finish("c/replay", other_statistics);
  Finish("c/replay of the reference");
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(difference().pattern(), v1::Difference::BY_CONSTRUCTION);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("cut.data, as batch norm"));
}

TEST_F(TwinTest, TheApiShowsProbesApartAndAResumeDropsThem) {
  RoundDifferently();
  FinishTwins(Sound);
  const v1::Job shown = PublicView(active_.job);
  EXPECT_EQ(shown.runs_size(), 2);
  ASSERT_EQ(shown.probes_size(), 2);
  EXPECT_EQ(shown.probes(1).name(), "c/twin");

  ClearVerdicts(active_.job);
  EXPECT_EQ(active_.job.runs_size(), 2);
  EXPECT_FALSE(candidate().verdict() || candidate().has_twin() || candidate().has_drift() ||
               candidate().has_first_difference() || candidate().has_smallest_visible_fault());
}

}  // namespace
}  // namespace lockstep
