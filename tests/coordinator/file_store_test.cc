// Tests FileStore in a folder, with its parts and its Janitor.
#include "coordinator/files/file_store.h"

#include "coordinator/files/janitor.h"
#include "gmock/gmock.h"
#include "tests/coordinator/test_support.h"

namespace lockstep {
namespace {

using testing::IsEmpty;

// The SHA-256 of "abc", from FIPS 180-2.
constexpr char kAbc[] = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

class FileStoreTest : public TestWithStores {
 protected:
  FileStoreTest() { Open(absl::Hours(1), absl::Hours(1)); }

  // A negative duration makes a reservation or a hold expire as soon as it is made.
  void Open(absl::Duration grace, absl::Duration hold) {
    janitor_.reset();
    files_ = FileStore::Open({{state_, {}}, grace, hold}, nullptr, stores_).value();
    janitor_.emplace(stores_, *files_).Start();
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
    return files_->folders().WriteShard(request);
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
    EXPECT_EQ(janitor_->DiscardInput(kAbc), absl::OkStatus());
    return files_->inputs().files().Find(kAbc).ok();
  }

  // Commits the sealed folder as the only checkpoint of `job`.
  SavedCheckpoint Commit(ActiveJob& job, const std::string& folder, int step) {
    const SavedCheckpoint saved = {
        Parse<v1::Checkpoint>(absl::StrCat("id: '", Path(folder).filename().string(),
                                           "' step: ", step, " shards { digest: '", kAbc, "' }")),
        {},
        folder};
    EXPECT_EQ(MakeFolder(state_ / folder), absl::OkStatus());
    EXPECT_EQ(WriteFile(state_ / folder / kAbc, "abc"), absl::OkStatus());
    const UnusedFiles unused = stores_.CommitCheckpoint(job, 0, saved, /*keep=*/1).value();
    for (const std::string& dropped : unused.sealed_folders) janitor_->DiscardFolder(dropped);
    janitor_->CatchUp();
    return saved;
  }

  bool MayRead(const std::string& team, const std::string& checkpoint = "") {
    v1::LocateFileRequest request;
    request.set_digest(kAbc);
    request.set_checkpoint_id(checkpoint);
    return files_->Find(request, team).ok();
  }

  std::unique_ptr<FileStore> files_;
  std::optional<Janitor> janitor_;
};

TEST_F(FileStoreTest, AShardMayRepeatAChunkButNotSkipOrChangeOne) {
  ASSERT_OK(janitor_->OpenAttempt("a"));
  ASSERT_OK(Write(0, "a", false));
  EXPECT_TRUE(absl::IsDataLoss(Write(2, "c", true)));
  ASSERT_OK(Write(0, "a", false));
  EXPECT_TRUE(absl::IsDataLoss(Write(1, "bx", true)));
  ASSERT_OK(Write(1, "bc", true));
}

TEST_F(FileStoreTest, ASealedCheckpointIsOutOfItsAttemptsReach) {
  ASSERT_OK(janitor_->OpenAttempt("a"));
  ASSERT_OK(Write(0, "abc", true));
  EXPECT_EQ(Seal().value(), "shards/a.5");
  ASSERT_OK(Write(0, "xyz", false));
  EXPECT_EQ(Seal().value(), "shards/a.5");
  janitor_->CloseAttempt("a");
  EXPECT_FALSE(Write(0, "xyz", false).ok());
  janitor_->CatchUp();
  EXPECT_EQ(ReadFile(files_->folders().Locate("shards/a.5") / kAbc, 100).value(), "abc");
}

TEST_F(FileStoreTest, ACheckpointThatLacksAShardIsNotSealed) {
  ASSERT_OK(MakeFolder(state_ / "shards/a/5"));
  EXPECT_TRUE(absl::IsNotFound(Seal().status()));
  EXPECT_FALSE(Exists(state_ / "shards/a.5"));
}

TEST_F(FileStoreTest, AStartRemovesLeftoversAndRefusesStorageThatIsNotMounted) {
  for (const char* folder : {"shards/a.5", "shards/a.6", "scratch/x"})
    ASSERT_OK(MakeFolder(state_ / folder));
  ActiveJob job = Insert("id: 'j'");
  Commit(job, "shards/a.5", 5);
  ASSERT_OK(files_->RemoveLeftovers());
  EXPECT_TRUE(Exists(state_ / "shards/a.5"));
  EXPECT_FALSE(Exists(state_ / "shards/a.6") || Exists(state_ / "scratch"));

  EXPECT_TRUE(
      absl::IsFailedPrecondition(ShardFolders::Open({state_, {}}, {state_ / "gone/a.6"}).status()));
  // This checkpoint has moved to the present root.
  ASSERT_OK(ShardFolders::Open({state_, {}}, {state_ / "gone/a.5"}).status());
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
  Delete("j");
  EXPECT_FALSE(SurvivesRemoval());
}

TEST_F(FileStoreTest, AReservationExpiresButAHeldInputStays) {
  Open(absl::Hours(-1), absl::Hours(1));
  Upload("x");
  const Holds::Id backup = {"", "backup"};
  ASSERT_OK(
      files_->holds().TakeListed(backup, [] { return std::vector<Holds::Item>{{kAbc, ""}}; }));
  EXPECT_TRUE(SurvivesRemoval());
  ASSERT_OK(files_->holds().End(backup));
  janitor_->CatchUp();
  EXPECT_FALSE(files_->inputs().Find(kAbc).ok());
}

TEST_F(FileStoreTest, AHoldKeepsOnlyItsCheckpointAndOutlastsTheJobAndARestart) {
  ActiveJob job = Insert("id: 'j' team: 'x'");
  const SavedCheckpoint first = Commit(job, "shards/a.1", 1);
  EXPECT_TRUE(files_->holds().TakeCheckpoint({"x", "export"}, first).value());
  const SavedCheckpoint second = Commit(job, "shards/a.2", 2);
  Commit(job, "shards/a.3", 3);
  EXPECT_FALSE(Exists(state_ / "shards/a.2"));
  EXPECT_FALSE(files_->holds().TakeCheckpoint({"x", "late"}, second).value());

  ASSERT_OK(stores_.jobs().MarkDeleted("j"));
  Open(absl::Hours(1), absl::Hours(1));
  ASSERT_OK(files_->holds().End({"y", "export"}));
  janitor_->CatchUp();
  ASSERT_OK(files_->RemoveLeftovers());
  EXPECT_FALSE(Exists(state_ / "shards/a.3"));
  EXPECT_TRUE(MayRead("x", "a.1"));
  EXPECT_FALSE(MayRead("y", "a.1"));

  ASSERT_OK(files_->holds().End({"x", "export"}));
  janitor_->CatchUp();
  EXPECT_FALSE(Exists(state_ / "shards/a.1"));
}

TEST_F(FileStoreTest, AHoldThatIsNotRenewedEnds) {
  Open(absl::Hours(1), absl::Hours(-1));
  ActiveJob job = Insert("id: 'j'");
  EXPECT_TRUE(files_->holds().TakeCheckpoint({"", "h"}, Commit(job, "shards/a.1", 1)).value());
  Commit(job, "shards/a.2", 2);
  EXPECT_FALSE(Exists(state_ / "shards/a.1"));
}

TEST_F(FileStoreTest, ATeamReadsOnlyTheFilesThatItUploadedOrThatItsJobsName) {
  Upload("x");
  EXPECT_TRUE(MayRead("x"));
  EXPECT_FALSE(MayRead("y"));
  Insert(absl::StrCat("id: 'j' team: 'y' inputs { digest: '", kAbc, "' }"));
  EXPECT_TRUE(MayRead("y"));
}

TEST_F(FileStoreTest, ATeamsObjectServesNoOtherTeamThoughItClaimsTheSameDigest) {
  InputStore& inputs = files_->inputs();
  ASSERT_OK(inputs.AddObject({.name = absl::StrCat("x/", kAbc), .key = "forged"}));
  Upload("y");
  EXPECT_EQ(inputs.Resolve("x", kAbc, /*must_own=*/true).value().key, "forged");
  EXPECT_EQ(inputs.Resolve("y", kAbc, /*must_own=*/false).value().name, kAbc);
  EXPECT_FALSE(MayRead("z"));
}

TEST_F(FileStoreTest, ADamagedInputCountsAsMissing) {
  Upload("x");
  const StoredFile stored = files_->inputs().Find(kAbc).value();
  ASSERT_OK(files_->Verify(stored, absl::InfiniteFuture()));
  ASSERT_OK(WriteFile(stored.path, "abd"));
  EXPECT_TRUE(absl::IsNotFound(files_->Verify(stored, absl::InfiniteFuture())));
}

}  // namespace
}  // namespace lockstep
