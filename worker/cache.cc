#include "worker/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <vector>

#include "common/status.h"

namespace lockstep {

Cache::Cache(Path folder, int64_t max_bytes, bool is_own)
    : store_(std::move(folder)), max_bytes_(max_bytes), may_evict_(is_own) {
  AtomicFile::RemoveLeftovers(store_.folder());
  Trim();
}

absl::StatusOr<Cache::Entry> Cache::Find(const std::string& digest) const {
  ASSIGN_OR_RETURN(const Path path, store_.Find(digest));
  ASSIGN_OR_RETURN(File lock, File::OpenToRead(path));
  RETURN_IF_ERROR(lock.WaitForLock(File::Lock::kShared));
  futimens(lock.descriptor(), nullptr);
  return lock;
}

absl::StatusOr<Cache::Entry> Cache::Put(const std::string& digest, int64_t bytes,
                                        absl::FunctionRef<absl::Status(ByteSink)> produce) {
  may_evict_ = true;
  MakeRoom(bytes);
  RETURN_IF_ERROR(store_.Put(digest, produce));
  return Find(digest);
}

void Cache::Trim() {
  if (may_evict_) MakeRoom(0);
}

int64_t Cache::Bytes() const {
  int64_t bytes = 0;
  for (const DigestStore::Stored& file : store_.List()) bytes += file.bytes;
  return bytes;
}

void Cache::MakeRoom(int64_t bytes) {
  std::vector<DigestStore::Stored> files = store_.List();
  std::ranges::sort(files, {}, &DigestStore::Stored::changed);
  for (const DigestStore::Stored& file : files) bytes += file.bytes;
  for (const DigestStore::Stored& file : files) {
    if (bytes <= max_bytes_) return;
    const absl::StatusOr<File> lock = File::Open(store_.folder() / file.digest, O_WRONLY);
    if (!lock.ok() || !lock->TryLock(File::Lock::kExclusive)) continue;
    store_.Erase(file.digest);
    bytes -= file.bytes;
  }
}

}  // namespace lockstep
