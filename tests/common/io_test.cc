#include <fcntl.h>
#include <sys/stat.h>

#include "absl/time/clock.h"
#include "common/io/digest.h"
#include "common/io/digest_store.h"
#include "common/io/file.h"
#include "common/io/json.h"
#include "common/io/subprocess.h"
#include "common/spelling.h"
#include "common/text.h"
#include "tests/common/support.h"

namespace lockstep {
namespace {

using absl::StatusCode;

// The examples of FIPS 180-2.
constexpr char kDigestOfAbc[] = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
constexpr char kDigestOfMillionAs[] =
    "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0";

using FileTest = FolderTest;

TEST_F(FileTest, ReadsExactlyWhatIsAskedOrFails) {
  const File file = File::OpenToRead(Put("a", "0123456789")).value();
  std::string bytes(3, '\0');
  EXPECT_EQ(file.ReadAt(7, 3, bytes.data()), absl::OkStatus());
  EXPECT_EQ(bytes, "789");
  EXPECT_THAT(file.ReadAt(8, 3, bytes.data()),
              FailsWith(StatusCode::kDataLoss, "ends early, at byte 10"));
  EXPECT_EQ(file.ReadAll(10).value(), "0123456789");
  EXPECT_THAT(file.ReadAll(9).status(), IsRefused("has 10 bytes; the limit is 9"));
}

TEST_F(FileTest, StreamsAMebibyteAtATimeUntilTheSinkFails) {
  std::string content;
  for (int i = 0; content.size() < (2 << 20) + 9; ++i) content += std::to_string(i);
  const File file = File::InMemory(content).value();
  std::vector<std::string> chunks;
  const auto keep = [&](std::string_view bytes) {
    chunks.emplace_back(bytes);
    return chunks.size() <= 3 ? absl::OkStatus() : absl::AbortedError("enough");
  };
  EXPECT_EQ(file.Stream(2, (2 << 20) + 5, keep), absl::OkStatus());
  ASSERT_EQ(chunks.size(), 3);
  EXPECT_TRUE(chunks[0] + chunks[1] + chunks[2] == content.substr(2, (2 << 20) + 5));
  EXPECT_EQ(chunks[2].size(), 5);
  EXPECT_EQ(file.StreamAll(keep), absl::AbortedError("enough"));
  EXPECT_EQ(chunks.size(), 4);
}

TEST_F(FileTest, OnlyRegularFilesOpenToRead) {
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(File::OpenToRead(folder_ / "pipe").status(), IsRefused("is not a regular file"));
  EXPECT_THAT(File::OpenToRead(folder_).status(), IsRefused("is a folder"));
  EXPECT_THAT(File::OpenToRead(folder_ / "none").status(),
              FailsWith(StatusCode::kNotFound, (folder_ / "none").string()));
}

TEST_F(FileTest, AnAliasOutlivesTheName) {
  const File file = File::OpenToRead(Put("a", "kept")).value();
  Remove(folder_ / "a");
  EXPECT_EQ(ReadFile(file.Alias(), 100).value(), "kept");
}

TEST_F(FileTest, AnAtomicFileAppearsOnlyWhenCommitted) {
  const Path path = Put("a", "old");
  {
    AtomicFile dropped = AtomicFile::Create(path).value();
    ASSERT_EQ(dropped.Append("dropped"), absl::OkStatus());
  }
  EXPECT_THAT(Entries(), ElementsAre("a"));
  AtomicFile file = AtomicFile::Create(path).value();
  ASSERT_EQ(file.Append("n"), absl::OkStatus());
  ASSERT_EQ(file.Append("ew"), absl::OkStatus());
  EXPECT_EQ(ReadFile(path, 100).value(), "old");
  ASSERT_EQ(file.Commit(), absl::OkStatus());
  EXPECT_EQ(ReadFile(path, 100).value(), "new");
  EXPECT_THAT(Entries(), ElementsAre("a"));
}

TEST_F(FileTest, OnlyTheDraftsOfDeadWritersAreLeftovers) {
  Put(".partial-of-a-crash");
  Put("other");
  AtomicFile live = AtomicFile::Create(folder_ / "live").value();
  AtomicFile::RemoveLeftovers(folder_);
  EXPECT_EQ(live.Commit(), absl::OkStatus());
  EXPECT_THAT(Entries(), ElementsAre("live", "other"));
}

TEST_F(FileTest, SharedLocksKeepOutAnExclusiveOne) {
  const auto open = [path = Put("lock")] { return File::Open(path, O_RDWR).value(); };
  const File writer = open();
  {
    const File one = open();
    const File two = open();
    EXPECT_TRUE(one.TryLock(File::Lock::kShared));
    EXPECT_TRUE(two.TryLock(File::Lock::kShared));
    EXPECT_EQ(writer.LockOfOthers(), File::Lock::kShared);
    EXPECT_FALSE(writer.TryLock(File::Lock::kExclusive));
  }
  EXPECT_TRUE(writer.TryLock(File::Lock::kExclusive));
  EXPECT_EQ(open().LockOfOthers(), File::Lock::kExclusive);
}

TEST_F(FileTest, AStateFolderIsPrivateAndHasOneDaemon) {
  const Path state = folder_ / "deep" / "state";
  {
    const File claim = ClaimStateFolder(state).value();
    EXPECT_EQ(std::filesystem::status(state).permissions(), std::filesystem::perms::owner_all);
    EXPECT_TRUE(IsClaimed(state));
    EXPECT_THAT(ClaimStateFolder(state).status(),
                FailsWith(StatusCode::kFailedPrecondition, "another daemon"));
  }
  EXPECT_FALSE(IsClaimed(state));
}

TEST_F(FileTest, LinksMayNotLeadOutOfARoot) {
  const Path root = folder_ / "root";
  const Path inside = Put("root/sub/a");
  create_symlink(inside, root / "in");
  create_symlink(Put("root-beside/b"), root / "out");
  EXPECT_EQ(ResolveWithin(root, root / "in").value(), inside);
  EXPECT_THAT(ResolveWithin(root, root / "out").status(), IsRefused("leads out of"));
  EXPECT_THAT(ResolveWithin(root, root / "sub/../..").status(), IsRefused("leads out of"));
}

using DigestTest = FolderTest;

TEST_F(DigestTest, IsSha256HoweverTheBytesArrive) {
  Digester digester;
  for (const char* piece : {"a", "", "bc"}) digester.Add(piece);
  EXPECT_EQ(digester.Finish(), kDigestOfAbc);
  const Path path = Put("a", std::string(1'000'000, 'a'));
  EXPECT_EQ(VerifyFile(path, kDigestOfMillionAs), absl::OkStatus());
  EXPECT_EQ(VerifyFile(path, kDigestOfAbc).code(), StatusCode::kDataLoss);
}

TEST_F(DigestTest, HasSixtyFourLowerCaseDigits) {
  EXPECT_EQ(CheckDigest(kDigestOfAbc), absl::OkStatus());
  for (const std::string& text : {std::string(63, 'a'), std::string(65, 'a'), std::string(64, 'A'),
                                  "../" + std::string(61, 'a')})
    EXPECT_THAT(CheckDigest(text), IsRefused("64 lower-case")) << text;
}

TEST_F(DigestTest, AStoreKeepsOnlyBytesThatHaveTheirDigest) {
  const DigestStore store(folder_);
  EXPECT_EQ(store.Put(kDigestOfAbc, [](ByteSink sink) { return sink("abd"); }).code(),
            StatusCode::kDataLoss);
  EXPECT_THAT(Entries(), IsEmpty());
  EXPECT_EQ(store.Find(kDigestOfAbc).status().code(), StatusCode::kNotFound);

  ASSERT_EQ(store.Put(kDigestOfAbc, [](ByteSink sink) { return sink("abc"); }), absl::OkStatus());
  EXPECT_EQ(ReadFile(store.Find(kDigestOfAbc).value(), 100).value(), "abc");
  Put("stray");
  EXPECT_THAT(store.Find("stray").status(), IsRefused("a digest is"));
  ASSERT_EQ(store.List().size(), 1);
  EXPECT_EQ(store.List()[0].bytes, 3);
  store.Erase(kDigestOfAbc);
  EXPECT_THAT(Entries(), ElementsAre("stray"));
}

TEST(JsonTest, TakesOnlyAnObjectOfLimitedDepth) {
  const auto nested = [](size_t depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_EQ(ParseJsonObject("\xEF\xBB\xBF{\"a\": 2}\r\n").value().at("a").get<int>(), 2);
  EXPECT_EQ(ParseJsonObject(nested(64)).status(), absl::OkStatus());
  EXPECT_THAT(ParseJsonObject(nested(65)).status(), IsRefused("more than 64 deep"));
  EXPECT_THAT(ParseJsonObject(nested(100'000)).status(), IsRefused("more than 64 deep"));
  EXPECT_THAT(ParseJsonObject("[1]").status(), IsRefused("found array"));
  EXPECT_THAT(ParseJsonObject("{\n\"a\": 1,\n}").status(), IsRefused("line 3"));
  for (const char* text : {"", "{", "{\"a\": 1e999}", "{\"a\": \"\xFF\"}"})
    EXPECT_THAT(ParseJsonObject(text).status(), IsRefused("not valid JSON")) << text;
}

absl::StatusOr<std::string> RunShell(const std::string& script, const std::string& input = "") {
  return RunProgram({"/bin/sh", "-c", script}, input, [] { return true; });
}

TEST(SubprocessTest, ReturnsTheOutputOrQuotesTheError) {
  EXPECT_EQ(RunShell("read word; echo got $word; echo noise >&2", "this\n").value(), "got this\n");
  EXPECT_THAT(RunShell("echo why >&2; exit 3").status(),
              FailsWith(StatusCode::kInternal, "exited with code 3: why"));
  EXPECT_THAT(RunShell("kill -9 $$").status(),
              FailsWith(StatusCode::kInternal, "was killed by signal 9"));
}

TEST(SubprocessTest, AProgramThatIsNoLongerWantedIsKilled) {
  const absl::Time start = absl::Now();
  EXPECT_EQ(RunProgram({"/bin/sleep", "50"}, "", [] { return false; }).status().code(),
            StatusCode::kCancelled);
  EXPECT_LT(absl::Now() - start, absl::Seconds(40));
}

TEST(TextTest, InvalidBytesBecomeQuestionMarks) {
  EXPECT_EQ(ValidUtf8("né ✓"), "né ✓");
  EXPECT_EQ(ValidUtf8("a\xFF-\xE2\x9C"), "a?-??");
}

TEST(TextTest, TheNearestWordForgivesTyposCaseAndShortening) {
  const std::vector<std::string> words = {"data", "batch_size", "steps", "seed"};
  EXPECT_EQ(Nearest("stpes", words), "steps");
  EXPECT_EQ(Nearest("SEED", words), "seed");
  EXPECT_EQ(Nearest("batch", words), "batch_size");
  EXPECT_EQ(Nearest("batchSize", words), "batch_size");
}

TEST(TextTest, AWordThatIsLikeNoChoiceGetsNoGuess) {
  const std::vector<std::string> words = {"lr", "reduction", "attention_bias"};
  EXPECT_EQ(CloseMatch("rl", words), "lr");
  for (const char* word : {"", "r", "ir", "deviation", "attention_mask", "accumulation_steps"})
    EXPECT_EQ(CloseMatch(word, words), std::nullopt) << word;
  EXPECT_EQ(Nearest("beta", words), "one of lr, reduction, attention_bias");
}

}  // namespace
}  // namespace lockstep
