#pragma once

#include <atomic>
#include <set>
#include <string>

#include "common/daemon/chore.h"
#include "coordinator/files/file_store.h"

namespace lockstep {

// Removes what nothing needs any more: the rows of deleted jobs, files, objects and abandoned
// uploads. It works in the background and in short steps, and spares what is held. Object storage
// has a thread of its own, so that an outage holds up nothing else. Thread-safe.
class Janitor {
 public:
  // The arguments must outlive the janitor.
  Janitor(Stores& stores, FileStore& files);

  // Nothing is removed before this call, which must follow OpenAttempt for all stored attempts.
  void Start();

  // Spends up to a few seconds on what is left, and the next start does the rest.
  void Finish();

  // An attempt's shards are spared for as long as it is open.
  absl::Status OpenAttempt(const std::string& id);
  void CloseAttempt(const std::string& id);

  // Takes a folder that FileStore::Seal named, and that the database no longer does.
  void DiscardFolder(const std::string& folder);

  // Removes an input, unless it is used or held.
  absl::Status DiscardInput(const std::string& name);

  // Removes an input even if jobs name it, so that the next upload replaces it.
  void DiscardDamagedInput(const StoredFile& file);

  // Waits, for a bounded time, until all that has been deleted or discarded is gone.
  void CatchUp();

  // Makes the janitor look at once for jobs and holds that have ended.
  void Wake() { cleaner_.Wake(); }

 private:
  // These two are the work of the two threads.
  absl::Status Clean();
  absl::Status SweepBucket();

  absl::Status Discard(const UnusedFiles& unused);
  absl::Status EmptyTrash();
  absl::Status DropTokensAndSpools();
  absl::StatusOr<bool> IsFolderNeeded(const std::string& folder);

  void QueueSweep(const std::string& prefix);
  // Removes the unneeded objects and uploads whose keys start with `prefix`. With an empty one, it
  // spares whatever may still be on its way into the database.
  absl::Status Sweep(const std::string& prefix);
  bool IsInProgress(const std::string& key);
  absl::StatusOr<bool> IsObjectNeeded(const std::string& key);

  Stores& stores_;
  FileStore& files_;
  std::atomic<bool> is_active_ = false;

  absl::Mutex mutex_;
  std::set<std::string> open_attempts_;
  std::set<Path> closed_folders_;
  std::set<std::string> sealed_folders_;
  std::set<std::string> prefixes_;

  absl::Time next_full_sweep_ = absl::InfinitePast();
  Chore sweeper_;
  Chore cleaner_;
};

}  // namespace lockstep
