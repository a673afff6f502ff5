// The verdicts on the traces of users' own scripts.
#include "gmock/gmock.h"
#include "tests/coordinator/fake_comparison.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class ScriptTest : public TestWithComparison {
 protected:
  // Finishes the reference, which rounds as `ours` says, and the script. `recording` has the fields
  // that describe the script's trace.
  void Record(const std::string& recording, const Deviation& script,
              const std::string& changes = "", const Deviation& ours = GradientOff(1e-6)) {
    Submit("recorded: 'trace'", changes);
    *RunNamed("c").mutable_recording() = Parse<v1::Recording>(recording);
    Finish("reference", ours);
    Finish("c", script);
  }

  // Does the same, lets all probes run soundly, and returns the verdict.
  v1::Verdict Judge(const std::string& recording, const Deviation& script,
                    const std::string& changes = "", const Deviation& ours = GradientOff(1e-6)) {
    Record(recording, script, changes, ours);
    while (!Queued().empty()) Finish(Queued()[0]);
    return candidate().verdict();
  }
};

TEST_F(ScriptTest, ASoundScriptInFp64IsEquivalentToTheReferencesTwin) {
  Record("precision: FP64", GradientOff(1e-13));
  ASSERT_THAT(Queued(), ElementsAre("reference/twin"));
  Finish("reference/twin");
  EXPECT_EQ(candidate().verdict(), v1::EQUIVALENT);
  EXPECT_EQ(candidate().twin().steps(), 4);
  EXPECT_EQ(Where(), "1 GRADIENT b");
}

TEST_F(ScriptTest, AScriptsGradientsAreTakenAfterClipping) {
  const std::string clips = "optimizer { clip_norm: 6.5 }";
  // PyTorch's clip_grad_norm_ adds 1e-6 to the norm.
  const Deviation clipped = Scaled(1, v1::GRADIENT, 6.5 / (13 + 1e-6));
  EXPECT_EQ(Judge("precision: FP64", clipped, clips), v1::EQUIVALENT);
  EXPECT_EQ(Judge("precision: FP64", Sound, clips), v1::DIVERGED);
  EXPECT_EQ(difference().pattern(), v1::Difference::CONSTANT_RATIO);
}

TEST_F(ScriptTest, Fp64ShowsASmallFaultAndNoScriptIsReplayed) {
  Record("precision: FP64", GradientOff(1e-7, /*from=*/2));
  Finish("reference/twin");
  ASSERT_THAT(Queued(), ElementsAre("reference/nudged twin"));
  Finish("reference/nudged twin");
  EXPECT_THAT(Queued(), IsEmpty());
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(Where(), "2 GRADIENT b");
  EXPECT_THAT(difference().explanation(), HasSubstr("gradients that are not cleared"));
}

TEST_F(ScriptTest, AnotherLearningRateIsNamed) {
  const auto doubled = [](FakeStep& step) {
    step.lr *= 2;
    Scaled(1, v1::PARAMETER, 0.9)(step);
  };
  EXPECT_EQ(Judge("precision: FP64", doubled), v1::DIVERGED);
  EXPECT_EQ(Where(), "1 PARAMETER w");
  EXPECT_THAT(difference().explanation(), HasSubstr("rate is 2 times the job's"));
}

TEST_F(ScriptTest, AFaultThatBeginsWithUnevenMicroBatchesIsAMeanOfMeans) {
  EXPECT_EQ(Judge("precision: FP64 uneven_steps: [3, 4]", GradientOff(0.1, 3)), v1::DIVERGED);
  EXPECT_EQ(difference().pattern(), v1::Difference::MEAN_OF_MEANS);
  // Any fault might show in step 1, so there it is only a suspicion.
  EXPECT_EQ(Judge("precision: FP64 uneven_steps: 1", GradientOff(0.1)), v1::DIVERGED);
  EXPECT_FALSE(difference().pattern());
  EXPECT_THAT(difference().explanation(), HasSubstr("may be a mean of means"));
}

TEST_F(ScriptTest, RanksThatHoldDifferentValuesDivergeWithoutATwin) {
  Record("replicas_differ { step: 1 phase: GRADIENT tensor: 'b' rank: 1 }", Sound);
  EXPECT_THAT(Queued(), IsEmpty());
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
  EXPECT_EQ(difference().pattern(), v1::Difference::ONE_SHARD);
  EXPECT_THAT(difference().explanation(), HasSubstr("whether the gradients are reduced"));
}

TEST_F(ScriptTest, WithoutItsWeightsOnlyAGradientThatIsOffByFivePercentInTheFirstThreeStepsCounts) {
  EXPECT_EQ(Judge("precision: FP32", GradientOff(0.04)), v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("no gross fault"));
  EXPECT_EQ(Judge("precision: FP32", GradientOff(0.06, /*from=*/3)), v1::DIVERGED);
  EXPECT_EQ(Where(), "3 GRADIENT b");
  EXPECT_EQ(Judge("precision: FP32", GradientOff(0.06, /*from=*/4)), v1::INCONCLUSIVE);
}

// The trace has the script's weights, and our own gradient "b" is off by 1e-7 in fp32.
class SingleStepTest : public ScriptTest {
 protected:
  v1::Verdict JudgeSteps(const Deviation& script, const std::string& recording = "",
                         const Deviation& nudged = Sound) {
    Record("precision: FP32 steps_with_weights: 4 " + recording, script);
    Finish("c/twin");
    Finish("c/fp32 twin", GradientOff(1e-7));
    while (!Queued().empty()) Finish(Queued()[0], nudged);
    return candidate().verdict();
  }
};

TEST_F(SingleStepTest, AnErrorWithinThirtyTimesOursIsEquivalentAndNeedsNoNudge) {
  EXPECT_EQ(JudgeSteps(GradientOff(2.9e-6)), v1::EQUIVALENT);
  EXPECT_NEAR(candidate().smallest_visible_fault(), 3e-6, 1e-7);
  EXPECT_EQ(active_.job.runs_size(), 4);
  const v1::Run& narrow = RunNamed("c/fp32 twin");
  EXPECT_EQ(narrow.spec().precision(), v1::JobSpec::FP32);
  EXPECT_EQ(narrow.spec().recorded(), "trace");
  EXPECT_THAT(narrow.probe().single_steps(), ElementsAre(1, 2, 3, 4));
}

TEST_F(SingleStepTest, ASmallFaultMustShowInTwoStepsAndAGrossOneInOne) {
  EXPECT_EQ(JudgeSteps(GradientOff(3.1e-6, /*from=*/3)), v1::DIVERGED);
  EXPECT_EQ(Where(), "3 GRADIENT b");
  EXPECT_EQ(JudgeSteps(GradientOff(0.04, /*from=*/4)), v1::INCONCLUSIVE);
  EXPECT_EQ(JudgeSteps(GradientOff(0.06, /*from=*/4)), v1::DIVERGED);
}

TEST_F(SingleStepTest, AKinkThatANudgeCrossesTooIsExcusedInItsOwnStepsOnly) {
  const Deviation kink = GradientOff(1e-3, /*from=*/3);
  EXPECT_EQ(JudgeSteps(kink, "", kink), v1::EQUIVALENT);
  EXPECT_LT(candidate().smallest_visible_fault(), 1e-5);
  EXPECT_EQ(JudgeSteps(GradientOff(1e-3), "", kink), v1::DIVERGED);
}

TEST_F(SingleStepTest, TheSmoothEffectOfANudgeExcusesNothing) {
  Record("precision: FP32 steps_with_weights: 4", GradientOff(1e-5));
  Finish("c/twin");
  Finish("c/fp32 twin", GradientOff(1e-7));
  Finish("c/nudged twin", GradientOff(1e-3));
  Finish("c/twin nudged back", GradientOff(-1e-3));
  EXPECT_EQ(candidate().verdict(), v1::DIVERGED);
}

TEST_F(SingleStepTest, AWrongUpdateIsNamedUnlessAGradientIsWrongFirst) {
  const std::string update = "update_differs { step: 2 phase: PARAMETER tensor: 'w' }";
  EXPECT_EQ(JudgeSteps(GradientOff(1e-3, /*from=*/3), update), v1::DIVERGED);
  EXPECT_EQ(Where(), "2 PARAMETER w");
  JudgeSteps(GradientOff(1e-3, /*from=*/2), update);
  EXPECT_EQ(Where(), "2 GRADIENT b");
}

TEST_F(SingleStepTest, UpdatesThatWereNotJudgedAllowNoEquivalent) {
  EXPECT_EQ(JudgeSteps(Sound, "unjudged_update: 'optimizer.larc'"), v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("optimizer.larc"));
}

TEST_F(ScriptTest, InSixteenBitsItMustBeOffByFortyPercentAndThirtyTimesOurOwnRounding) {
  const std::string bf16 = "precision: BF16";
  EXPECT_EQ(Judge(bf16, GradientOff(0.35), bf16, GradientOff(0.001)), v1::INCONCLUSIVE);
  EXPECT_EQ(Judge(bf16, GradientOff(0.5), bf16, GradientOff(0.016)), v1::DIVERGED);
  EXPECT_EQ(Judge(bf16, GradientOff(0.5), bf16, GradientOff(0.017)), v1::INCONCLUSIVE);
}

TEST_F(ScriptTest, InAnotherPrecisionThanTheJobsOnlyScaledOrMissingGradientsCount) {
  EXPECT_EQ(Judge("precision: BF16", GradientOff(0.9)), v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("with `precision: bf16`"));
  EXPECT_EQ(Judge("precision: BF16", Scaled(1, v1::GRADIENT, 0.5)), v1::DIVERGED);
  EXPECT_EQ(difference().pattern(), v1::Difference::CONSTANT_RATIO);
  const auto lacks_b = [](FakeStep& step) {
    std::erase_if(step.tensors, [](const FakeTensor& tensor) { return tensor.name == "b"; });
  };
  EXPECT_EQ(Judge("precision: BF16", lacks_b), v1::DIVERGED);
  EXPECT_THAT(difference().explanation(), HasSubstr("no such gradient"));
}

TEST_F(ScriptTest, DropoutAllowsNoVerdictButAConstantRatioIsStillStated) {
  EXPECT_EQ(Judge("precision: FP64 randomness: 'the script'", Scaled(1, v1::GRADIENT, 0.25)),
            v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("the script draws random numbers"));
  EXPECT_EQ(difference().pattern(), v1::Difference::CONSTANT_RATIO);
}

TEST_F(ScriptTest, AModelThatDoesNotRunInFp64IsInconclusive) {
  Record("precision: FP64", Sound);
  Fail("reference/twin", "no fp64 kernel");
  EXPECT_EQ(candidate().verdict(), v1::INCONCLUSIVE);
  EXPECT_THAT(candidate().verdict_reason(), HasSubstr("no fp64 kernel"));
}

}  // namespace
}  // namespace lockstep
