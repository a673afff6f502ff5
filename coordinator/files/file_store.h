#pragma once

#include <memory>
#include <string>

#include "coordinator/files/holds.h"
#include "coordinator/files/input_store.h"
#include "coordinator/files/object_storage.h"
#include "coordinator/files/shard_folders.h"

namespace lockstep {

// The coordinator's files besides the database: uploaded inputs, and the shards of checkpoints. New
// files go to object storage if there is one, and earlier ones stay where they are. The Janitor
// removes them. Thread-safe.
class FileStore {
 public:
  struct Options {
    ShardFolders::Options folders;
    // How long an uploaded file is kept if no job names it.
    absl::Duration upload_grace;
    // How long a hold lasts unless it is renewed.
    absl::Duration hold_duration;
  };

  // `stores` must outlive the store. `objects` may be null.
  static absl::StatusOr<std::unique_ptr<FileStore>> Open(const Options& options,
                                                         std::unique_ptr<ObjectStorage> objects,
                                                         Stores& stores);

  InputStore& inputs() { return inputs_; }
  Holds& holds() { return holds_; }
  const ShardFolders& folders() const { return folders_; }
  // Null without object storage.
  const ObjectStorage* objects() const { return objects_.get(); }

  // A folder for temporary files, which is removed when the coordinator starts.
  Path scratch() const { return folders_.state() / "scratch"; }

  // Returns the free space of the state folder's disk or the shards', whichever has less.
  int64_t FreeBytes() const;

  // Removes what a crash left behind in the folders.
  absl::Status RemoveLeftovers();

  // Returns the name under which to store the folder of a checkpoint's shards, which the attempt
  // has written. Sealing it again is harmless.
  absl::StatusOr<std::string> Seal(const std::string& attempt_id,
                                   const v1::Checkpoint& checkpoint) const;

  // Finds an input or a shard for a caller of `team`, which is empty for a caller that may read all
  // files. Returns DataLoss for a shard that its checkpoint has lost.
  absl::StatusOr<StoredFile> Find(const v1::LocateFileRequest& request, const std::string& team);

  // Finds a file that a job of `team` could name as an input. It may be a shard in a folder.
  absl::StatusOr<StoredFile> FindForJob(const std::string& team, const std::string& digest,
                                        bool must_own);

  // Makes an input of such a shard, and does nothing for another file.
  absl::Status KeepAsInput(const StoredFile& file) const;

  // Returns NotFound if a file is damaged. A file in a folder is read until its end or `deadline`.
  // An object must have the size and the ETag with which it was stored.
  absl::Status Verify(const StoredFile& file, absl::Time deadline) const;

  // Passes a range of a file to `sink`, through the coordinator even if it is an object.
  absl::Status Read(const StoredFile& file, int64_t offset, int64_t size, ByteSink sink) const;

 private:
  FileStore(const Options& options, ShardFolders folders, std::unique_ptr<ObjectStorage> objects,
            Stores& stores)
      : stores_(stores),
        folders_(std::move(folders)),
        objects_(std::move(objects)),
        inputs_(folders_.state() / "files", stores.database(), options.upload_grace),
        holds_(stores.database(), options.hold_duration) {}

  absl::StatusOr<StoredFile> FindShard(const std::string& folder, const std::string& digest) const;

  Stores& stores_;
  const ShardFolders folders_;
  const std::unique_ptr<ObjectStorage> objects_;
  InputStore inputs_;
  Holds holds_;
};

}  // namespace lockstep
