#include "worker/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/io/digest.h"
#include "common/spec/local_file.h"
#include "common/status.h"

namespace lockstep {
namespace {

// Returns the record of the `bytes` bytes that `produce` gives, and passes them on to `sink`.
absl::StatusOr<v1::CacheRecord> Summarise(int64_t bytes, Cache::Producer produce, ByteSink sink) {
  // Small blocks keep the read of one sample cheap. This many have 16 MiB of checksums.
  constexpr int64_t kMostBlocks = 4 << 20;
  BlockSummer summer(bytes, kMostBlocks);
  Digester digester;
  RETURN_IF_ERROR(produce([&](std::string_view chunk) {
    summer.Add(chunk);
    digester.Add(chunk);
    return sink(chunk);
  }));
  v1::CacheRecord record;
  record.set_digest(digester.Finish());
  *record.mutable_blocks() = summer.Finish();
  return record;
}

absl::StatusOr<v1::CacheRecord> SummariseFile(const File& file, Cache::IsWanted is_wanted) {
  ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  return Summarise(
      bytes, [&](ByteSink sink) { return file.StreamAll(sink); },
      [&](std::string_view) { return is_wanted() ? absl::OkStatus() : absl::CancelledError(); });
}

}  // namespace

Cache::Cache(Path folder, int64_t max_bytes, Path stored_files)
    : store_(std::move(folder)),
      records_(store_.folder() / "records"),
      max_bytes_(max_bytes),
      stored_files_(std::move(stored_files)) {
  AtomicFile::RemoveLeftovers(store_.folder());
  AtomicFile::RemoveLeftovers(records_);
  // No eviction removes the record of a file that lies elsewhere.
  const auto limit = std::filesystem::file_time_type::clock::now() - std::chrono::days(30);
  for (const DigestStore::Stored& record : DigestStore(records_).List()) {
    if (record.changed < limit && !store_.Find(record.digest).ok()) Distrust(record.digest);
  }
  Trim();
}

absl::StatusOr<Cache::Entry> Cache::FindOrMake(const std::string& name, const std::string& digest,
                                               IsWanted is_wanted,
                                               absl::FunctionRef<absl::StatusOr<Entry>()> make) {
  RETURN_IF_ERROR(CheckDigest(name));
  RETURN_IF_ERROR(MakeFolder(records_));
  const Path turn_path = RecordPath(name + ".lock");
  ASSIGN_OR_RETURN(const File turn, File::Open(turn_path, O_RDWR | O_CREAT));
  for (; !turn.TryLock(File::Lock::kExclusive); absl::SleepFor(absl::Milliseconds(20))) {
    if (!is_wanted()) return absl::CancelledError();
  }
  // A caller that comes just then locks a new file, and at worst repeats another's work.
  const absl::Cleanup tidy = [&] { Remove(turn_path); };
  absl::StatusOr<Entry> found = Find(name, digest, is_wanted);
  if (found.ok() || !IsLostFile(found.status())) return found;
  return make();
}

absl::StatusOr<Cache::Entry> Cache::Find(const std::string& name, const std::string& digest,
                                         IsWanted is_wanted) const {
  const bool is_stored = !stored_files_.empty() && Exists(stored_files_ / name);
  ASSIGN_OR_RETURN(File file,
                   File::OpenToRead((is_stored ? stored_files_ : store_.folder()) / name));
  RETURN_IF_ERROR(file.WaitForLock(File::Lock::kShared));
  if (!is_stored) futimens(file.descriptor(), nullptr);
  if (absl::StatusOr<File> stored = File::OpenToRead(RecordPath(name)); stored.ok()) {
    futimens(stored->descriptor(), nullptr);
    if (const absl::StatusOr<v1::CacheRecord> record = ReadRecord(*stored); record.ok())
      return Entry{name, record->digest(), std::move(file), *std::move(stored)};
  }
  if (digest.empty()) return NoSuchFile(name);
  ASSIGN_OR_RETURN(const v1::CacheRecord record, SummariseFile(file, is_wanted));
  if (record.digest() != digest) {
    LOG(WARNING) << file.name() << " is damaged, and is fetched again";
    return NoSuchFile(name);
  }
  ASSIGN_OR_RETURN(File stored, WriteRecord(name, record));
  return Entry{name, digest, std::move(file), std::move(stored), true};
}

absl::StatusOr<Cache::Entry> Cache::Put(const std::string& name, const std::string& digest,
                                        int64_t bytes, Producer produce) {
  store_.Erase(name);
  MakeRoom(bytes);
  ASSIGN_OR_RETURN(AtomicFile draft, AtomicFile::Create(store_.folder() / name));
  ASSIGN_OR_RETURN(
      const v1::CacheRecord record,
      Summarise(bytes, produce, [&](std::string_view chunk) { return draft.Append(chunk); }));
  if (!digest.empty() && record.digest() != digest)
    return absl::DataLossError("the bytes do not have their digest");
  ASSIGN_OR_RETURN(File stored, WriteRecord(name, record));
  // Once it is open, an eviction by another user of the folder cannot take the file away.
  ASSIGN_OR_RETURN(File file, draft.OpenToRead());
  RETURN_IF_ERROR(draft.Commit());
  RETURN_IF_ERROR(file.WaitForLock(File::Lock::kShared));
  return Entry{name, record.digest(), std::move(file), std::move(stored), true};
}

absl::StatusOr<std::string> Cache::DigestOfOutsideFile(const File& file, const std::string& stamp,
                                                       IsWanted is_wanted) const {
  const std::string name = DigestOf(absl::StrCat("outside ", stamp, " ", file.name()));
  if (const absl::StatusOr<File> stored = File::OpenToRead(RecordPath(name)); stored.ok()) {
    futimens(stored->descriptor(), nullptr);
    if (const auto record = ReadRecord(*stored); record.ok()) return record->digest();
  }
  ASSIGN_OR_RETURN(v1::CacheRecord record, SummariseFile(file, is_wanted));
  *record.mutable_blocks() = BlockSummer(0, 1).Finish();
  RETURN_IF_ERROR(WriteRecord(name, record).status());
  return record.digest();
}

absl::StatusOr<File> Cache::WriteRecord(const std::string& name,
                                        const v1::CacheRecord& record) const {
  RETURN_IF_ERROR(MakeFolder(records_));
  ASSIGN_OR_RETURN(AtomicFile draft, AtomicFile::Create(RecordPath(name)));
  RETURN_IF_ERROR(draft.Append(SerialiseRecord(record)));
  ASSIGN_OR_RETURN(File stored, draft.OpenToRead());
  RETURN_IF_ERROR(draft.Commit());
  return stored;
}

int64_t Cache::Bytes() const {
  int64_t bytes = 0;
  for (const DigestStore::Stored& file : store_.List()) bytes += file.bytes;
  return bytes;
}

void Cache::MakeRoom(int64_t bytes) const {
  std::vector<DigestStore::Stored> files = store_.List();
  std::ranges::sort(files, {}, &DigestStore::Stored::changed);
  for (const DigestStore::Stored& file : files) bytes += file.bytes;
  for (const DigestStore::Stored& file : files) {
    if (bytes <= max_bytes_) return;
    const absl::StatusOr<File> lock = File::Open(store_.folder() / file.digest, O_WRONLY);
    if (!lock.ok() || !lock->TryLock(File::Lock::kExclusive)) continue;
    store_.Erase(file.digest);
    Distrust(file.digest);
    bytes -= file.bytes;
  }
}

}  // namespace lockstep
