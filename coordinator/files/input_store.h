#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/io/digest_store.h"
#include "coordinator/files/stored_file.h"
#include "coordinator/store/shared_database.h"

namespace lockstep {

// Returns the relative path of an input in a backup, and in a newly restored state folder. Each
// team's copy from object storage has its own path, so that its digest is checked separately. Those
// paths lie below "shards", as clients of release 0.2 accept only that folder and "files".
std::string PathInBackup(const std::string& name);

// Keeps track of the uploaded files: where each lies, which teams may use it, and how long it must
// stay. Thread-safe.
//
// A file in the folder has had its digest checked, so one copy serves all teams, and its name is
// that digest. The coordinator never sees the bytes of a file in object storage. Each team
// therefore has its own copy there, named by ObjectName.
//
// A client uploads a file, or learns that the file is there already, some time before it submits
// the job that names it. A reservation keeps the file from being removed in between. It ends when
// the job is created, or when the grace period is over. Reservations are the rows of the table
// `promises`.
class InputStore {
 public:
  // While one of these exists, the file with its name is not removed.
  class Pin {
   public:
    Pin(InputStore& store, const std::string& name);
    Pin(const Pin&) = delete;
    ~Pin();

   private:
    InputStore& store_;
    std::multiset<std::string>::iterator entry_;
  };

  // `folder` must exist, and `database` must outlive the store.
  InputStore(Path folder, SharedDatabase& database, absl::Duration grace)
      : files_(std::move(folder)), database_(database), grace_(grace) {}

  const DigestStore& files() const { return files_; }
  absl::Duration grace() const { return grace_; }

  // Returns NotFound if no file has this name.
  absl::StatusOr<StoredFile> Find(const std::string& name);

  // Returns the copy that serves `team`, which may be empty. With `must_own`, a copy that is not
  // the team's own counts only if the team has reserved it, or has a job that names it.
  absl::StatusOr<StoredFile> Resolve(const std::string& team, const std::string& digest,
                                     bool must_own);

  // Returns any team's copy in object storage.
  absl::StatusOr<StoredFile> FindAnyObject(const std::string& digest);

  // Calls `provide`, which stores the file or checks that it is there, and reserves the file for
  // the team if that succeeds. The file is safe from removal during the call too.
  absl::Status Reserve(const std::string& team, const std::string& name,
                       absl::FunctionRef<absl::Status()> provide);

  // Ends one of the team's reservations of a file that a stored job has come to name.
  void EndReservation(const std::string& team, const std::string& name);
  absl::Status DropExpiredReservations();

  // Records a file in object storage, in place of any earlier one with its name.
  absl::Status AddObject(const StoredFile& object);

  // Hard-links each team's restored copy of an input into this store's folder, and renames it from
  // TEAM/DIGEST to DIGEST in that team's jobs. A backup omits a copy with the wrong bytes. The jobs
  // that name such a copy keep TEAM/DIGEST, and so gain no right to another team's file.
  absl::Status AdoptRestoredObjects(const Path& state_folder);

  // Whether an object is recorded, or may be about to be.
  absl::StatusOr<bool> NeedsObject(const std::string& name, const std::string& key);

  // Lists the files that would be neither reserved nor named by a job if `doomed_jobs` were
  // deleted.
  absl::StatusOr<std::vector<StoredFile>> ListUnused(const std::set<std::string>& doomed_jobs);

  // These remove a file from the folder, or forget an object, which the caller then deletes. The
  // second spares a file that is pinned or reserved, or that a job names.
  void Drop(const StoredFile& file);
  void DropIfUnused(const std::string& name);

 private:
  absl::StatusOr<std::vector<StoredFile>> SelectObjects(std::string_view condition,
                                                        Database::Values values);
  absl::StatusOr<bool> IsOwner(const std::string& team, const std::string& name);
  absl::StatusOr<bool> IsUsed(const std::string& name, const std::set<std::string>& doomed_jobs);
  // Reservations made before this time, in microseconds since 1970, have expired.
  int64_t ExpiryLimit() const;

  const DigestStore files_;
  SharedDatabase& database_;
  const absl::Duration grace_;
  absl::Mutex mutex_;
  std::multiset<std::string> pinned_;
};

}  // namespace lockstep
