#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "common/io/digest_store.h"

namespace lockstep {

// A worker's copies of inputs. When they pass their bound, those go that were used longest ago.
// Thread-safe, and several workers may share the folder.
class Cache {
 public:
  // A locked file, which stays even past the bound. Use its alias, since a second download of the
  // same bytes takes its name.
  using Entry = File;

  // `folder` must exist. Unless it `is_own`, nothing goes from it until this worker has added
  // something, as it may be the coordinator's.
  Cache(Path folder, int64_t max_bytes, bool is_own);

  // NotFound if the cache lacks it.
  absl::StatusOr<Entry> Find(const std::string& digest) const;
  // Makes room for `bytes`, and stores what `produce` gives, as DigestStore::Put does. NotFound in
  // the rare case that another user of the folder took it out again at once.
  absl::StatusOr<Entry> Put(const std::string& digest, int64_t bytes,
                            absl::FunctionRef<absl::Status(ByteSink)> produce);
  // Call when entries have been let go.
  void Trim();

  int64_t Bytes() const;

 private:
  void MakeRoom(int64_t bytes);

  const DigestStore store_;
  const int64_t max_bytes_;
  std::atomic<bool> may_evict_;
};

}  // namespace lockstep
