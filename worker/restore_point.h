#pragma once

#include <deque>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "worker/storage_link.h"

namespace lockstep {

// The checkpoint from which an attempt starts. It brings the blocks that this host's ranks ask for
// into sparse copies of the shards, each block once however many ranks ask. Thread-safe.
class RestorePoint {
 public:
  // `link` must outlive this object. The copies are kept in `folder`.
  RestorePoint(StorageLink& link, v1::RestorePoint point, Path folder);

  const v1::Checkpoint& manifest() const { return point_.checkpoint(); }

  // Whether ranks read the stored shards themselves, and no copies.
  bool is_on_shared_storage() const { return !point_.folder().empty(); }

  // Returns the path of a file that has these blocks of a shard. Returns DataLoss if the stored
  // shard is missing or damaged.
  absl::StatusOr<Path> Fetch(int shard, std::span<const int64_t> blocks);

  void DropCopies() const { Remove(folder_); }

 private:
  struct Copy {
    absl::Mutex mutex;
    bool exists = false;
    std::vector<bool> has_block;
  };

  absl::Status Create(const v1::Checkpoint::Shard& shard, const Path& path);
  absl::Status FetchBlocks(const v1::Checkpoint::Shard& shard, std::span<const int64_t> blocks,
                           const Path& path, Copy& copy);
  v1::LocateFileRequest SourceOf(const v1::Checkpoint::Shard& shard) const;

  StorageLink& link_;
  const v1::RestorePoint point_;
  const Path folder_;
  std::deque<Copy> copies_;
};

}  // namespace lockstep
