#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "common/io/digest_store.h"

namespace lockstep {

// A worker's copies of input files, by digest. When they exceed the size limit, the least recently
// used are evicted. Thread-safe, and several workers may share the folder.
class Cache {
 public:
  // An open, locked file, which is not evicted while the entry lives. Give other processes its
  // Alias() and not its name, which a second download of the same bytes may take over.
  using Entry = File;

  // `folder` must exist. If `is_own` is false, the folder may be the coordinator's store, so
  // nothing is evicted from it until this worker has added a file.
  Cache(Path folder, int64_t max_bytes, bool is_own);

  // Returns NotFound if the cache lacks the file.
  absl::StatusOr<Entry> Find(const std::string& digest) const;
  // Makes room for `bytes`, and stores what `produce` gives, as DigestStore::Put does. Returns
  // NotFound in the rare case that another user of the folder evicted the file at once.
  absl::StatusOr<Entry> Put(const std::string& digest, int64_t bytes,
                            absl::FunctionRef<absl::Status(ByteSink)> produce);
  // Evicts files until the cache is within its limit. Call it after releasing entries.
  void Trim();

  int64_t Bytes() const;

 private:
  void MakeRoom(int64_t bytes);

  const DigestStore store_;
  const int64_t max_bytes_;
  std::atomic<bool> may_evict_;
};

}  // namespace lockstep
