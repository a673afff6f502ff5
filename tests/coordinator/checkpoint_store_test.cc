#include "coordinator/store/checkpoint_store.h"

#include "gmock/gmock.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

class CheckpointStoreTest : public TestWithStores {
 protected:
  void ReportPart(int step, int rank) {
    const auto report =
        Parse<v1::Report>(absl::StrCat("parts { rank: ", rank, " checkpoint { step: ", step,
                                       " shards { digest: 'of rank ", rank, "' } } }"));
    ASSERT_OK(AddReport(job_, 0, report));
  }

  std::optional<v1::Checkpoint> Merged() {
    return checkpoints_.MergeCompleteParts("j", 0, /*ranks=*/2).value();
  }

  // Commits a checkpoint of 100 bytes, and returns the folders that this leaves unused. Its id is
  // the folder's name, and its only shard has the digest "shard".
  std::vector<std::string> Commit(int step, const std::string& folder, int keep = 2) {
    const SavedCheckpoint saved = {
        Parse<v1::Checkpoint>(
            absl::StrCat("step: ", step, " id: '", folder, "' shards { digest: 'shard' }")),
        Parse<v1::CheckpointSummary>(absl::StrCat("size_bytes: 100 step: ", step)), folder};
    return stores_.CommitCheckpoint(job_, 0, saved, keep).value().sealed_folders;
  }

  void Damage(int step) {
    ASSERT_OK(checkpoints_.MarkDamaged(
        "j", 0, Parse<v1::CheckpointSummary>(absl::StrCat("damage: 'torn' step: ", step))));
  }

  CheckpointStore& checkpoints_ = stores_.checkpoints();
  ActiveJob job_ = Insert("id: 'j' state: RUNNING");
};

TEST_F(CheckpointStoreTest, PartsMergeInRankOrderOnceEveryRankHasReportedTheStep) {
  ReportPart(/*step=*/5, /*rank=*/1);
  ReportPart(5, 1);
  ReportPart(10, 1);
  EXPECT_FALSE(Merged().has_value());
  ReportPart(10, 0);
  ReportPart(5, 0);
  const v1::Checkpoint merged = Merged().value();
  EXPECT_EQ(merged.step(), 5);
  ASSERT_EQ(merged.shards_size(), 2);
  EXPECT_EQ(merged.shards(0).digest(), "of rank 0");
  Commit(5, "five");
  EXPECT_EQ(Merged().value().step(), 10);
}

TEST_F(CheckpointStoreTest, PartsOfTwoAttemptsNeverMakeOneCheckpoint) {
  ReportPart(5, 0);
  ASSERT_OK(Rewind(job_, 0, 0));
  ReportPart(5, 1);
  EXPECT_FALSE(Merged().has_value());
}

TEST_F(CheckpointStoreTest, OnlyUndamagedCheckpointsCountAmongThoseToKeep) {
  EXPECT_THAT(Commit(1, "one"), IsEmpty());
  EXPECT_THAT(Commit(2, "two"), IsEmpty());
  EXPECT_THAT(Commit(3, "three"), ElementsAre("one"));
  Damage(3);
  EXPECT_THAT(Commit(4, "four"), IsEmpty());
  EXPECT_THAT(Commit(5, "five"), UnorderedElementsAre("two", "three"));
  EXPECT_EQ(checkpoints_.BytesOfJob("j").value(), 200);
}

TEST_F(CheckpointStoreTest, ADamagedCheckpointIsPassedOverUntilItIsWrittenAgain) {
  EXPECT_EQ(checkpoints_.NewestStep("j", 0).value(), 0);
  Commit(1, "one");
  Commit(2, "two");
  Damage(2);
  EXPECT_EQ(checkpoints_.NewestStep("j", 0).value(), 1);
  EXPECT_EQ(checkpoints_.Get("j", 0, std::nullopt).value().value().folder, "one");
  EXPECT_EQ(checkpoints_.Get("j", 0, 2).value().value().summary.damage(), "torn");
  EXPECT_THAT(Commit(2, "again"), ElementsAre("two"));
  EXPECT_EQ(checkpoints_.NewestStep("j", 0).value(), 2);
}

TEST_F(CheckpointStoreTest, EqualShardsOfTwoCheckpointsAreToldApart) {
  Commit(1, "one");
  Commit(2, "two");
  EXPECT_EQ(checkpoints_.FolderOfShard("shard", "one").value(), "one");
  EXPECT_EQ(checkpoints_.FolderOfShard("shard", "two").value(), "two");
  EXPECT_THAT(checkpoints_.FolderOfShard("shard", "").value(), testing::AnyOf("one", "two"));
  EXPECT_EQ(checkpoints_.FolderOfShard("other", "").value(), "");
}

TEST_F(CheckpointStoreTest, TheFoldersOfCheckpointsAndOpenAttemptsAreInUseUntilTheJobIsDeleted) {
  job_.record.add_attempts()->set_id("attempt");
  Commit(1, /*folder=*/"");  // As one of schema version 1 is.
  Commit(2, "two");
  EXPECT_THAT(stores_.FoldersInUse().value(), ElementsAre("attempt", "two"));
  EXPECT_THAT(Delete("j").sealed_folders, ElementsAre("two"));
  EXPECT_THAT(stores_.FoldersInUse().value(), IsEmpty());
}

TEST_F(CheckpointStoreTest, TheBestCheckpointIsKeptBeyondTheNewest) {
  job_.job.mutable_runs(0)->set_best_step(1);
  Commit(1, "one", /*keep=*/1);
  EXPECT_THAT(Commit(2, "two", 1), IsEmpty());
  EXPECT_THAT(Commit(3, "three", 1), ElementsAre("two"));
  job_.job.mutable_runs(0)->set_best_step(4);
  EXPECT_THAT(Commit(4, "four", 1), UnorderedElementsAre("one", "three"));
}

TEST_F(CheckpointStoreTest, AForkKeepsTheFolderOfItsParentsCheckpointInUse) {
  Commit(1, "one");
  ActiveJob fork = {Parse<v1::Job>("id: 'fork' state: QUEUED runs { name: 'a' }")};
  const std::vector starts = {checkpoints_.Get("j", 0, 1).value().value()};
  ASSERT_OK(stores_.InsertFork(fork, "", {}, starts));
  EXPECT_EQ(checkpoints_.BytesOfJob("j").value(), 0);
  Delete("j");
  EXPECT_TRUE(checkpoints_.IsFolderInUse("one").value());
  EXPECT_EQ(checkpoints_.FolderOfShard("shard", "one").value(), "one");
  EXPECT_EQ(checkpoints_.BytesOfJob("fork").value(), 100);
  Delete("fork");
  EXPECT_FALSE(checkpoints_.IsFolderInUse("one").value());
}

}  // namespace
}  // namespace lockstep
