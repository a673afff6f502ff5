#include "coordinator/verdict/operator_traces.h"

#include <bit>

#include "gmock/gmock.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using TracedOperator = v1::Difference::Operator;

// A replay of a model with the operators "first" and "second". Rank r computes the micro-batch that
// starts at row r. Every value has 4 elements in all, each of which is 1 unless a test changes it.
class FakeReplay {
 public:
  explicit FakeReplay(int ranks, bool recomputes = false) : traces_(ranks) {
    traces_[0] = Parse<v1::Trace>(R"(stages { site: 0 operator { name: "first" } }
                                     stages { site: 1 operator { name: "second" } })");
    for (int rank = 0; rank < ranks; ++rank) {
      traces_[rank].set_rank(rank);
      for (const auto pass :
           {TracedOperator::FORWARD, TracedOperator::RECOMPUTE, TracedOperator::BACKWARD}) {
        if (pass == TracedOperator::RECOMPUTE && !recomputes) continue;
        for (const int stage : {0, 1}) {
          v1::Trace::Entry& entry = *traces_[rank].add_entries();
          entry.set_stage(stage);
          entry.set_pass(pass);
          entry.set_first_row(rank);
          entry.set_is_logical(true);
          entry.set_elements(4 / ranks);
          Fill(entry, 1);
        }
      }
    }
  }

  FakeReplay& Change(int rank, TracedOperator::Pass pass, int stage, double element) {
    for (v1::Trace::Entry& entry : *traces_[rank].mutable_entries()) {
      if (entry.pass() == pass && entry.stage() == stage) Fill(entry, element);
    }
    return *this;
  }

  OperatorTraces traces() const { return traces_; }

 private:
  static void Fill(v1::Trace::Entry& entry, double element) {
    entry.set_fingerprint(std::bit_cast<uint64_t>(element));
    entry.set_sum(element * entry.elements());
    entry.set_squares(element * element * entry.elements());
  }

  std::vector<v1::Trace> traces_;
};

// Returns the operator, its pass and its ranks, as in "second FORWARD 1".
std::string FirstDiffering(const FakeReplay& reference, const FakeReplay& candidate,
                           ExpectedMatch match, bool only_forward = false) {
  const auto found =
      FirstDifferingOperator(reference.traces(), candidate.traces(), match, only_forward);
  if (!found) return "none";
  std::string text = found->op.name() + " " + TracedOperator::Pass_Name(found->op.pass());
  for (const int rank : found->ranks) absl::StrAppend(&text, " ", rank);
  return text;
}

TEST(OperatorTracesTest, ForwardIsSearchedFromTheFirstOperatorAndBackwardFromTheLast) {
  FakeReplay faulty(2);
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kBits), "none");
  faulty.Change(0, TracedOperator::BACKWARD, 0, 2).Change(1, TracedOperator::BACKWARD, 1, 2);
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kBits), "second BACKWARD 1");
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kBits, /*only_forward=*/true),
            "none");
  faulty.Change(0, TracedOperator::FORWARD, 0, 2).Change(1, TracedOperator::FORWARD, 1, 2);
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kBits), "first FORWARD 0");
}

TEST(OperatorTracesTest, ARecomputationMustRepeatTheReferencesForward) {
  FakeReplay faulty(2, /*recomputes=*/true);
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kBits), "none");
  faulty.Change(1, TracedOperator::RECOMPUTE, 0, 2);
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kBits), "first RECOMPUTE 1");
}

TEST(OperatorTracesTest, BetweenTwinsRoundingIsNoDifference) {
  FakeReplay faulty(2);
  faulty.Change(0, TracedOperator::FORWARD, 0, 1 + 1e-12);
  faulty.Change(1, TracedOperator::FORWARD, 1, 1 + 1e-6);
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kBits), "first FORWARD 0");
  EXPECT_EQ(FirstDiffering(FakeReplay(2), faulty, ExpectedMatch::kTiles), "second FORWARD 1");
}

TEST(OperatorTracesTest, BetweenTwoCutsWholeTensorsAreComparedAndNoRankIsNamed) {
  FakeReplay faulty(2);
  EXPECT_EQ(FirstDiffering(FakeReplay(1), faulty, ExpectedMatch::kWholeTensors), "none");
  faulty.Change(1, TracedOperator::FORWARD, 1, 1 + 1e-6);
  EXPECT_EQ(FirstDiffering(FakeReplay(1), faulty, ExpectedMatch::kWholeTensors), "second FORWARD");
}

TEST(OperatorTracesTest, APieceIsComparedWithTheSumOfWhatTheReferencesRanksHoldOfIt) {
  const auto part = [](int fingerprint, double sum) {
    return absl::StrCat("parts { fingerprint: ", fingerprint, " sketch { sums: ", sum, " } }");
  };
  const std::vector reference = {Parse<v1::Trace>("rank: 0 " + part(1, 1) + part(10, 2)),
                                 Parse<v1::Trace>("rank: 1 " + part(2, 3) + part(20, 4))};
  const std::vector candidate = {Parse<v1::Trace>("rank: 0 " + part(3, 4)),
                                 Parse<v1::Trace>("rank: 1 " + part(31, 6.5)),
                                 Parse<v1::Trace>("rank: 2")};
  EXPECT_EQ(CompareShards(reference, candidate, 0).holders, 2);
  EXPECT_THAT(CompareShards(reference, candidate, 0).differing, ElementsAre(1));
  EXPECT_THAT(CompareShards(reference, candidate, 0.4).differing, ElementsAre(1));
  EXPECT_THAT(CompareShards(reference, candidate, 0.6).differing, IsEmpty());
}

}  // namespace
}  // namespace lockstep
