// Tests FileStore, and the InputStore within it.
#include "coordinator/store/file_store.h"

#include "gmock/gmock.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::IsEmpty;

// The SHA-256 of "abc", from FIPS 180-2.
constexpr char kAbc[] = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

class FileStoreTest : public TestWithStores {
 protected:
  ~FileStoreTest() override { Remove(state_); }

  absl::StatusOr<std::unique_ptr<FileStore>> Open(absl::Duration grace,
                                                  const std::set<std::string>& in_use = {}) {
    return FileStore::Open({.state = state_, .root = {}, .upload_grace = grace}, in_use,
                           stores_.database());
  }

  // Writes a chunk of the shard "abc", in step 5 of the attempt "a".
  absl::Status Write(int offset, const std::string& chunk, bool is_last) {
    v1::WriteShardRequest request;
    request.set_attempt_id("a");
    request.set_step(5);
    request.set_digest(kAbc);
    request.set_offset(offset);
    request.set_chunk(chunk);
    request.set_is_last(is_last);
    return files_->WriteShard(request);
  }

  absl::StatusOr<std::string> Seal() {
    return files_->Seal(
        "a", Parse<v1::Checkpoint>(absl::StrCat("step: 5 shards { digest: '", kAbc, "' }")));
  }

  void Upload(const std::string& team) {
    InputStore& inputs = files_->inputs();
    const auto put = [&] {
      return inputs.files().Put(kAbc, [](ByteSink to) { return to("abc"); });
    };
    ASSERT_OK(inputs.Reserve(team, kAbc, put));
  }

  bool SurvivesRemoval() {
    files_->inputs().RemoveIfUnused(kAbc);
    return files_->inputs().files().Find(kAbc).ok();
  }

  const Path state_ = Path(testing::TempDir()) / RandomHex();
  std::unique_ptr<FileStore> files_ = Open(absl::Hours(1)).value();
};

TEST_F(FileStoreTest, AShardMayRepeatAChunkButNotSkipOrChangeOne) {
  ASSERT_OK(files_->MakeAttemptFolder("a"));
  ASSERT_OK(Write(0, "a", false));
  EXPECT_TRUE(absl::IsDataLoss(Write(2, "c", true)));
  ASSERT_OK(Write(0, "a", false));
  EXPECT_TRUE(absl::IsDataLoss(Write(1, "bx", true)));
  ASSERT_OK(Write(1, "bc", true));
}

TEST_F(FileStoreTest, ASealedCheckpointIsOutOfItsAttemptsReach) {
  ASSERT_OK(files_->MakeAttemptFolder("a"));
  ASSERT_OK(Write(0, "abc", true));
  EXPECT_EQ(Seal().value(), "shards/a.5");
  ASSERT_OK(Write(0, "xyz", false));
  EXPECT_EQ(Seal().value(), "shards/a.5");
  files_->DiscardAttemptFolder("a");
  EXPECT_FALSE(Write(0, "xyz", false).ok());
  for (const Path& path : files_->TakeTrash()) Remove(path);
  EXPECT_EQ(ReadFile(files_->Locate("shards/a.5") / kAbc, 100).value(), "abc");
}

TEST_F(FileStoreTest, ACheckpointThatLacksAShardIsNotSealed) {
  ASSERT_OK(MakeFolder(state_ / "shards/a/5"));
  EXPECT_TRUE(absl::IsNotFound(Seal().status()));
  EXPECT_FALSE(Exists(state_ / "shards/a.5"));
}

TEST_F(FileStoreTest, AStartRemovesLeftoversAndRefusesStorageThatIsNotMounted) {
  for (const char* folder : {"shards/a.5", "shards/a.6", "scratch/x"})
    ASSERT_OK(MakeFolder(state_ / folder));
  files_->RemoveLeftovers({"shards/a.5"});
  EXPECT_TRUE(Exists(state_ / "shards/a.5"));
  EXPECT_FALSE(Exists(state_ / "shards/a.6") || Exists(state_ / "scratch"));

  EXPECT_TRUE(absl::IsFailedPrecondition(Open(absl::Hours(1), {state_ / "gone/a.6"}).status()));
  // This checkpoint has moved to the present root.
  ASSERT_OK(Open(absl::Hours(1), {state_ / "gone/a.5"}).status());
}

TEST_F(FileStoreTest, AnUploadStaysUntilEachReservationHasEndedAndNoJobNamesIt) {
  InputStore& inputs = files_->inputs();
  Upload("x");
  Upload("x");
  inputs.EndReservation("x", kAbc);
  EXPECT_TRUE(SurvivesRemoval());
  Insert(absl::StrCat("id: 'j' team: 'x' inputs { digest: '", kAbc, "' }"));
  inputs.EndReservation("x", kAbc);
  EXPECT_TRUE(SurvivesRemoval());
  EXPECT_THAT(inputs.ListUnused({}).value(), IsEmpty());
  EXPECT_EQ(inputs.ListUnused({"j"}).value().size(), 1);
  ASSERT_OK(stores_.DeleteJob("j").status());
  EXPECT_FALSE(SurvivesRemoval());
}

TEST_F(FileStoreTest, AReservationExpiresButNothingIsRemovedDuringABackup) {
  // With a negative grace period, a reservation has expired as soon as it is made.
  files_ = Open(absl::Hours(-1)).value();
  Upload("x");
  {
    const InputStore::RemovalPause backup(files_->inputs());
    files_->DiscardSealedFolder("shards/a.5");
    EXPECT_TRUE(SurvivesRemoval());
    EXPECT_THAT(files_->TakeTrash(), IsEmpty());
  }
  EXPECT_FALSE(SurvivesRemoval());
  EXPECT_EQ(files_->TakeTrash().size(), 1);
}

TEST_F(FileStoreTest, ATeamOwnsOnlyTheFilesThatItUploadedOrThatItsJobsName) {
  InputStore& inputs = files_->inputs();
  Upload("x");
  ASSERT_OK(inputs.CheckOwner("x", kAbc));
  EXPECT_TRUE(absl::IsNotFound(inputs.CheckOwner("y", kAbc)));
  Insert(absl::StrCat("id: 'j' team: 'y' inputs { digest: '", kAbc, "' }"));
  ASSERT_OK(inputs.CheckOwner("y", kAbc));
}

}  // namespace
}  // namespace lockstep
