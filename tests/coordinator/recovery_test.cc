#include "coordinator/cluster/recovery.h"

#include "common/spec/run_spec.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

TEST(RecoveryTest, TakesTheLargestMeshThatFitsAndKeepsTheAxesThatSplitMemory) {
  v1::Run run;
  v1::MeshShape mesh;
  mesh.set_replicate(2);
  mesh.set_shard(3);
  mesh.set_tensor(2);
  *run.mutable_spec()->mutable_mesh() = WithAllAxes(mesh);
  const auto largest = [&](int slots) {
    const std::optional<v1::MeshShape> found = LargestMesh(run, slots);
    return found ? MeshText(*found) : "none";
  };
  EXPECT_EQ(largest(99), "replicate=2,shard=3,tensor=2");
  EXPECT_EQ(largest(11), "replicate=2,shard=2,tensor=2");
  EXPECT_EQ(largest(7), "shard=3,tensor=2");
  EXPECT_EQ(largest(3), "shard=3");
  EXPECT_EQ(largest(0), "none");
  run.mutable_spec()->mutable_min_mesh()->set_tensor(2);
  EXPECT_EQ(largest(3), "tensor=2");
  EXPECT_EQ(largest(1), "none");
  run.set_too_few_ranks(2);
  EXPECT_EQ(largest(3), "none");
  EXPECT_EQ(FewestRanks(run), 4);
  // A run that reduces natively does not shrink, as its bits would change with the mesh.
  run.mutable_spec()->clear_min_mesh();
  run.mutable_spec()->set_reduction(v1::JobSpec::NATIVE);
  EXPECT_EQ(largest(11), "none");
}

// Rank 0 is on worker a and rank 1 on worker b. Both are in step 7.
v1::Failure StallWith(const std::string& of_rank_0, const std::string& of_rank_1) {
  return ExplainStall(Parse<v1::AttemptRecord>(absl::StrCat(
      "parts { worker { name: 'a' } ranks { rank: 0 } } ",
      "parts { worker { name: 'b' } ranks { rank: 1 } } failure { kind: STALL text: 'too slow' } ",
      "positions { rank: 0 step: 7 ", of_rank_0, "} positions { rank: 1 step: 7 ", of_rank_1,
      "}")));
}

TEST(RecoveryTest, AStallCountsAgainstARankOnlyIfItHangs) {
  const v1::Failure hung = StallWith("collective: 'all-gather'", "silent: true");
  EXPECT_EQ(hung.text(),
            "rank 1 on worker b stalled in step 7 (too slow); rank 0 waits in all-gather");
  EXPECT_EQ(hung.rank(), 1);

  const v1::Failure slow = StallWith("collective: 'all-gather'", "");
  EXPECT_THAT(slow.text(), testing::StartsWith("rank 1 on worker b was still at work in step 7"));
  EXPECT_FALSE(slow.has_rank());

  const v1::Failure apart = StallWith("collective: 'send'", "collective: 'receive'");
  EXPECT_THAT(apart.text(), testing::StartsWith("the ranks cannot reach one another in step 7"));
  EXPECT_FALSE(apart.has_rank());
}

}  // namespace
}  // namespace lockstep
