#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "coordinator/store/input_store.h"
#include "lockstep/v1/checkpoint.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep {

// The coordinator's files besides the database: uploaded inputs, and the shards of checkpoints.
// Thread-safe, except where a method says otherwise.
//
// All shards lie under one root. An attempt writes them as ATTEMPT/STEP/DIGEST. Once all shards of
// a step are there, their folder is sealed: it is renamed to ATTEMPT.STEP, where no rank writes.
// No two checkpoints share a file, so damage to one spares the others.
class FileStore {
 public:
  struct Options {
    // The coordinator's state folder.
    Path state;
    // The root of the shards. By default it is `shards` in the state folder.
    Path root;
    // Whether every worker has the root under the same path.
    bool is_shared = false;
    // How long an uploaded file is kept if no job names it.
    absl::Duration upload_grace;
  };

  // `database` must outlive the store. Returns FailedPrecondition if the storage that held one of
  // `folders_in_use` is not mounted, as all checkpoints on it would then be taken for damaged.
  static absl::StatusOr<std::unique_ptr<FileStore>> Open(
      Options options, const std::set<std::string>& folders_in_use, SharedDatabase& database);

  InputStore& inputs() { return inputs_; }
  // A folder for temporary files, which is removed when the coordinator starts.
  Path scratch() const { return options_.state / "scratch"; }
  // Returns the free space of the state folder's disk or the root's, whichever has less.
  int64_t FreeBytes() const;
  // Returns ResourceExhausted unless `file` can grow by `bytes` and leave room for the database.
  static absl::Status CheckRoom(const Path& file, size_t bytes);

  // Removes what a crash left behind: the scratch folder, and all shard folders not in use.
  void RemoveLeftovers(const std::set<std::string>& folders_in_use) const;

  // Makes the folder into which an attempt writes, unless it exists.
  absl::Status MakeAttemptFolder(const std::string& attempt_id) const;
  // Returns that folder if ranks write to it directly, and "" if they send their shards by RPC.
  std::string SharedAttemptFolder(const std::string& attempt_id) const;
  // Writes one chunk of a shard. After the last chunk, the shard is durable and verified.
  absl::Status WriteShard(const v1::WriteShardRequest& request) const;
  // Seals the folder of a checkpoint's shards, durably, and returns the name under which to store
  // it. Sealing it again is harmless.
  absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                   const v1::Checkpoint& checkpoint) const;

  // Returns the path of a folder that Seal named, even if the root has moved since.
  Path Locate(const std::string& folder) const;
  // Returns that path if ranks can read it directly, and "" if not.
  std::string LocateShared(const std::string& folder) const;
  // Copies a shard from a sealed folder to the inputs.
  absl::Status CopyToInputs(const std::string& folder, const std::string& digest) const;

  // Removing large files takes long, so these two only put a folder in the trash. The caller of
  // TakeTrash removes the paths that it gets. Calls of the three must not overlap.
  void DiscardAttemptFolder(const std::string& attempt_id);
  void DiscardSealedFolder(const std::string& folder) { trash_.push_back(Locate(folder)); }
  std::vector<Path> TakeTrash() {
    return inputs_.is_removal_paused() ? std::vector<Path>() : std::exchange(trash_, {});
  }

 private:
  FileStore(Options options, SharedDatabase& database)
      : options_(std::move(options)),
        inputs_(options_.state / "files", database, options_.upload_grace) {}

  // Makes a path within the state folder relative to it, so that the state folder can be moved.
  std::string Portable(const Path& path) const;

  const Options options_;
  InputStore inputs_;
  std::vector<Path> trash_;
};

}  // namespace lockstep
