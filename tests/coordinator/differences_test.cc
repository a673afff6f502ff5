// Tests ObservationReader, and the functions that compare two of them.
#include "coordinator/verdict/differences.h"

#include <limits>

#include "gmock/gmock.h"
#include "tests/coordinator/fake_comparison.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

// `edit` changes each observation after it has been made.
ObservationReader FakeReader(int steps, const Deviation& deviation = Sound,
                             const std::function<void(v1::Observation&)>& edit = nullptr,
                             double clip_norm = 0) {
  const auto source = [=](int number) -> absl::StatusOr<std::optional<v1::Observation>> {
    if (number > steps) return std::nullopt;
    FakeStep step(number);
    deviation(step);
    v1::Observation observation = step.Observation();
    if (edit) edit(observation);
    return observation;
  };
  return ObservationReader(source, clip_norm);
}

ObservationReader AtStepOne(ObservationReader reader) {
  EXPECT_EQ(reader.Seek(1), absl::OkStatus());
  return reader;
}

double DistanceOfB(const ObservationReader& candidate) {
  return Distance(AtStepOne(FakeReader(1)), AtStepOne(candidate), {v1::GRADIENT, "b"});
}

TEST(DifferencesTest, GradientsOffByAConstantAreCaughtThoughTheLossAgrees) {
  EXPECT_FALSE(DifferenceInStep(3, FakeReader(3), FakeReader(3)).value().has_value());
  const auto fault = [](FakeStep& step) {
    Scaled(2, v1::GRADIENT, 0.25)(step);
    Scaled(3, v1::LOSS, 2)(step);
  };
  const v1::Difference found =
      DifferenceInStep(2, FakeReader(3), FakeReader(3, fault)).value().value();
  EXPECT_EQ(found.step(), 2);
  EXPECT_EQ(found.phase(), v1::GRADIENT);
  EXPECT_EQ(found.tensor(), "b");
  EXPECT_EQ(found.ratio(), 0.25);
}

TEST(DifferencesTest, AMissingStepIsADifference) {
  EXPECT_EQ(DifferenceInStep(2, FakeReader(2), FakeReader(1)).value().value().step(), 2);
  EXPECT_EQ(DifferenceInStep(2, FakeReader(1), FakeReader(2)).value().value().step(), 2);
}

TEST(DifferencesTest, ADistanceIsRelativeToTheTensorAndAThousandthOfItsPhase) {
  // (3, 4) and (-3, -4) are 10 apart, and have the same norm.
  const Deviation negated = Scaled(1, v1::GRADIENT, -1, "b");
  EXPECT_DOUBLE_EQ(DistanceOfB(FakeReader(1, negated)), 10 / 5.013);
  const auto drop_sketches = [](v1::Observation& observation) { observation.clear_sketches(); };
  EXPECT_EQ(DistanceOfB(FakeReader(1, negated, drop_sketches)), 0);
  EXPECT_DOUBLE_EQ(DistanceOfB(FakeReader(1, GradientOff(1), drop_sketches)), 5 / 5.013);
}

TEST(DifferencesTest, ATensorThatIsNotFiniteIsInfinitelyFarAway) {
  EXPECT_EQ(DistanceOfB(FakeReader(1, GradientOff(std::nan("")))),
            std::numeric_limits<double>::infinity());
}

TEST(DifferencesTest, ClippingScalesOnlyTheGradientsAndOnlyDown) {
  const ObservationReader halved = AtStepOne(FakeReader(1, Sound, nullptr, /*clip_norm=*/6.5));
  EXPECT_NEAR(halved.Norm({v1::GRADIENT, "a"}), 6, 1e-6);
  EXPECT_EQ(halved.Norm({v1::PARAMETER, "w"}), 10);
  EXPECT_EQ(AtStepOne(FakeReader(1, Sound, nullptr, /*clip_norm=*/20)).Norm(v1::GRADIENT), 13);
}

TEST(DifferencesTest, AMalformedObservationIsAnErrorAndNoDifference) {
  const auto drop_norms = [](v1::Observation& observation) { observation.clear_norms(); };
  EXPECT_TRUE(absl::IsDataLoss(
      DifferenceInStep(1, FakeReader(1), FakeReader(1, Sound, drop_norms)).status()));
}

TEST(DifferencesTest, ARatioIsConstantOnlyIfAllGradientsShareIt) {
  const auto ratio = [](const Deviation& deviation) {
    return ConstantRatio(AtStepOne(FakeReader(1)), AtStepOne(FakeReader(1, deviation)), 1e-3);
  };
  EXPECT_EQ(ratio(Scaled(1, v1::GRADIENT, 4)), 4);
  EXPECT_EQ(ratio(Scaled(1, v1::GRADIENT, 4, "a")), std::nullopt);
  EXPECT_EQ(ratio(Scaled(1, v1::GRADIENT, 1.001)), std::nullopt);
}

TEST(DifferencesTest, TheTableOfDistancesHasARowForEachGradientAndParameter) {
  const v1::Distances table =
      MeasureDistances(FakeReader(2), FakeReader(2, GradientOff(1, /*from=*/2)), 2).value();
  EXPECT_THAT(table.steps(), ElementsAre(1, 2));
  ASSERT_EQ(table.rows_size(), 3);
  EXPECT_THAT(table.rows(0).distances(), ElementsAre(0, testing::FloatEq(5 / 5.013)));
  EXPECT_THAT(table.rows(2).distances(), ElementsAre(0, 0));
  EXPECT_FALSE(table.are_lower_bounds());
}

}  // namespace
}  // namespace lockstep
