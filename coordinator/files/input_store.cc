#include "coordinator/files/input_store.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/io/digest.h"
#include "common/status.h"
#include "coordinator/files/object_keys.h"

namespace lockstep {

std::string PathInBackup(const std::string& name) {
  if (!IsObjectName(name)) return "files/" + name;
  // The team's name is hashed, as a folder's name in a backup may have at most 63 bytes.
  return absl::StrCat("shards/inputs-", DigestOf(TeamInName(name)).substr(0, 32), "/",
                      DigestInName(name));
}

InputStore::Pin::Pin(InputStore& store, const std::string& name) : store_(store) {
  const absl::MutexLock lock(store_.mutex_);
  entry_ = store_.pinned_.insert(name);
}

InputStore::Pin::~Pin() {
  const absl::MutexLock lock(store_.mutex_);
  store_.pinned_.erase(entry_);
}

absl::StatusOr<std::vector<StoredFile>> InputStore::SelectObjects(std::string_view condition,
                                                                  Database::Values values) {
  std::vector<StoredFile> objects;
  RETURN_IF_ERROR(
      database_.Read(absl::StrCat("SELECT name, bytes, key, etag FROM objects WHERE ", condition),
                     values, [&](const Database::Row& row) {
                       objects.push_back({.name = std::string(row.Bytes(0)),
                                          .bytes = row.Integer(1),
                                          .key = std::string(row.Bytes(2)),
                                          .etag = std::string(row.Bytes(3))});
                       return absl::OkStatus();
                     }));
  return objects;
}

absl::StatusOr<StoredFile> InputStore::Find(const std::string& name) {
  if (IsObjectName(name)) {
    ASSIGN_OR_RETURN(const auto objects, SelectObjects("name = ?", {name}));
    if (objects.empty()) return NoSuchFile(DigestInName(name));
    return objects[0];
  }
  ASSIGN_OR_RETURN(const Path path, files_.Find(name));
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  return StoredFile{name, bytes, path};
}

absl::StatusOr<StoredFile> InputStore::Resolve(const std::string& team, const std::string& digest,
                                               bool must_own) {
  RETURN_IF_ERROR(CheckDigest(digest));
  const std::string own = ObjectName(team, digest);
  for (const std::string& name : {own, ObjectName("", digest), digest}) {
    absl::StatusOr<StoredFile> file = Find(name);
    if (absl::IsNotFound(file.status())) continue;
    if (!must_own || name == own) return file;
    ASSIGN_OR_RETURN(const bool is_owner, IsOwner(team, name));
    if (is_owner) return file;
  }
  return NoSuchFile(digest);
}

absl::StatusOr<StoredFile> InputStore::FindAnyObject(const std::string& digest) {
  ASSIGN_OR_RETURN(const auto objects, SelectObjects("digest = ? LIMIT 1", {digest}));
  if (objects.empty()) return NoSuchFile(digest);
  return objects[0];
}

absl::Status InputStore::Reserve(const std::string& team, const std::string& name,
                                 absl::FunctionRef<absl::Status()> provide) {
  const Pin pin(*this, name);
  RETURN_IF_ERROR(provide());
  return database_.Execute(
      "INSERT INTO promises VALUES (?1, ?2, 1, ?3)"
      " ON CONFLICT DO UPDATE SET count = iif(time < ?4, 1, count + 1), time = ?3",
      {name, team, absl::ToUnixMicros(absl::Now()), ExpiryLimit()});
}

void InputStore::EndReservation(const std::string& team, const std::string& name) {
  // If this fails, the reservation expires instead.
  database_
      .Execute("UPDATE promises SET count = count - 1 WHERE digest = ? AND team = ? AND count > 0",
               {name, team})
      .IgnoreError();
}

absl::Status InputStore::DropExpiredReservations() {
  return database_.Execute("DELETE FROM promises WHERE count = 0 OR time < ?", {ExpiryLimit()});
}

absl::Status InputStore::AddObject(const StoredFile& object) {
  return database_.Execute(
      "REPLACE INTO objects VALUES (?, ?, ?, ?, ?)",
      {object.name, DigestInName(object.name), object.key, object.bytes, object.etag});
}

absl::Status InputStore::AdoptRestoredObjects(const Path& state_folder) {
  ASSIGN_OR_RETURN(const auto names,
                   database_.ReadTexts("SELECT digest FROM files WHERE instr(digest, '/')"
                                       " EXCEPT SELECT name FROM objects",
                                       {}));
  for (const std::string& name : names) {
    const Path restored = state_folder / PathInBackup(name);
    if (!Exists(restored)) continue;
    // The restored file stays until it is removed as a leftover, so a crash here loses nothing.
    const std::string digest = DigestInName(name);
    std::error_code error;
    std::filesystem::create_hard_link(restored, files_.folder() / digest, error);
    if (error && error != std::errc::file_exists)
      return absl::ErrnoToStatus(error.value(), "cannot link " + restored.string());
    RETURN_IF_ERROR(SyncFolder(files_.folder()));
    RETURN_IF_ERROR(database_.Execute("UPDATE OR REPLACE files SET digest = ? WHERE digest = ?",
                                      {digest, name}));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> InputStore::NeedsObject(const std::string& name, const std::string& key) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const auto objects, SelectObjects("key = ?", {key}));
  return pinned_.contains(name) || !objects.empty();
}

absl::StatusOr<bool> InputStore::IsOwner(const std::string& team, const std::string& name) {
  ASSIGN_OR_RETURN(
      const auto rows,
      database_.ReadTexts("SELECT 1 FROM promises WHERE digest = ?1 AND team = ?2 AND count > 0"
                          " UNION ALL SELECT 1 FROM files CROSS JOIN jobs ON id = job"
                          " WHERE digest = ?1 AND team = ?2 LIMIT 1",
                          {name, team}));
  return !rows.empty();
}

absl::StatusOr<std::vector<StoredFile>> InputStore::ListUnused(
    const std::set<std::string>& doomed_jobs) {
  std::vector<StoredFile> files;
  for (bool has_more = true; has_more;) {
    ASSIGN_OR_RETURN(const auto some, SelectObjects("name > ? ORDER BY name LIMIT 1000",
                                                    {files.empty() ? "" : files.back().name}));
    files.insert(files.end(), some.begin(), some.end());
    has_more = !some.empty();
  }
  for (const DigestStore::Stored& file : files_.List())
    files.push_back({file.digest, file.bytes, files_.folder() / file.digest});

  std::vector<StoredFile> unused;
  for (StoredFile& file : files) {
    const absl::MutexLock lock(mutex_);
    ASSIGN_OR_RETURN(const bool is_used, IsUsed(file.name, doomed_jobs));
    if (!is_used) unused.push_back(std::move(file));
  }
  return unused;
}

void InputStore::Drop(const StoredFile& file) {
  if (file.key.empty()) return Remove(file.path);
  database_.Execute("DELETE FROM objects WHERE key = ?", {file.key}).IgnoreError();
}

void InputStore::DropIfUnused(const std::string& name) {
  const absl::StatusOr<StoredFile> file = Find(name);
  if (!file.ok()) return;
  // Freeing a large file's blocks takes long. Keeping it open delays that until after the lock.
  const absl::StatusOr<File> open = File::OpenToRead(file->path);
  const absl::MutexLock lock(mutex_);
  if (!IsUsed(name, {}).value_or(true)) Drop(*file);
}

absl::StatusOr<bool> InputStore::IsUsed(const std::string& name,
                                        const std::set<std::string>& doomed_jobs) {
  if (pinned_.contains(name)) return true;
  // With one row more than there are doomed jobs, at least one user is not among them.
  ASSIGN_OR_RETURN(
      const auto users,
      database_.ReadTexts("SELECT '' FROM promises WHERE digest = ?1 AND count > 0 AND time >= ?2"
                          " UNION ALL SELECT job FROM files WHERE digest = ?1 LIMIT ?3",
                          {name, ExpiryLimit(), std::ssize(doomed_jobs) + 1}));
  return std::ranges::any_of(users, [&](const auto& job) { return !doomed_jobs.contains(job); });
}

int64_t InputStore::ExpiryLimit() const { return absl::ToUnixMicros(absl::Now() - grace_); }

}  // namespace lockstep
