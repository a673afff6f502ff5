#pragma once

#include <set>
#include <string>

#include "common/io/file.h"
#include "lockstep/v1/checkpoint.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// The shards that lie in a file system. Thread-safe.
//
// All lie under one root. An attempt writes them as ATTEMPT/STEP/DIGEST. Once all shards of a step
// are there, their folder is sealed: it is renamed to ATTEMPT.STEP, where no rank writes. No two
// checkpoints of a run share a file, so damage to one spares the others. The first checkpoint of a
// fork has the same folder as its parent's.
class ShardFolders {
 public:
  struct Options {
    // The coordinator's state folder.
    Path state;
    // The root of the shards. By default it is `shards` in the state folder.
    Path root;
    // Whether every worker has the root under the same path.
    bool is_shared = false;
  };

  // Returns FailedPrecondition if the storage that held one of `folders_in_use` is not mounted, as
  // all checkpoints on it would then be taken for damaged.
  static absl::StatusOr<ShardFolders> Open(Options options,
                                           const std::set<std::string>& folders_in_use);

  const Path& state() const { return options_.state; }
  const Path& root() const { return options_.root; }
  bool is_shared() const { return options_.is_shared; }

  // Removes the folders that a crash left behind.
  void RemoveLeftovers(const std::set<std::string>& folders_in_use) const;

  // Makes the folder into which an attempt writes, unless it exists.
  absl::Status MakeAttemptFolder(const std::string& attempt_id) const;

  // Keeps the attempt from writing more, and returns the path to remove.
  Path CloseAttemptFolder(const std::string& attempt_id) const;

  // Returns that folder if ranks write to it directly, and "" if they send their shards by RPC.
  std::string SharedAttemptFolder(const std::string& attempt_id) const;

  // Writes one chunk of a shard. After the last chunk, the shard is durable and verified.
  absl::Status WriteShard(const v1::WriteShardRequest& request) const;

  // Whether the attempt has written any shard of the step here.
  bool HasStep(const std::string& attempt_id, int step) const;

  // Seals the folder of a checkpoint's shards, durably, and returns the name under which to store
  // it. Sealing it again is harmless.
  absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                   const v1::Checkpoint& checkpoint) const;

  // Returns the path of a folder that Seal named, even if the root has moved since.
  Path Locate(const std::string& folder) const;

  // Returns that path if ranks can read it directly, and "" if not.
  std::string LocateShared(const std::string& folder) const;

 private:
  explicit ShardFolders(Options options) : options_(std::move(options)) {}

  // Makes a path within the state folder relative to it, so that the state folder can be moved.
  std::string Portable(const Path& path) const;

  Options options_;
};

// Returns ResourceExhausted unless `file` can grow by `bytes` and leave room for the database.
absl::Status CheckDiskRoom(const Path& file, size_t bytes);

}  // namespace lockstep
