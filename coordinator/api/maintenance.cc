#include "coordinator/api/maintenance.h"

#include "absl/cleanup/cleanup.h"
#include "common/formats/state_folder.h"
#include "common/io/digest.h"
#include "common/log.h"
#include "common/proto_time.h"
#include "common/status.h"
#include "coordinator/files/object_keys.h"

namespace lockstep {
namespace {

// The state of the cluster at one moment, and the files that it names.
struct Snapshot {
  std::vector<Holds::Item> items;
  // The path of each file in the backup, and where to find it.
  std::vector<v1::BackupResponse> files;
};

// Writes a copy of the database to `path`, changed as a restored state folder needs it.
absl::StatusOr<Snapshot> TakeSnapshot(SharedDatabase& database, const Path& path) {
  ASSIGN_OR_RETURN(Database copy, Database::Open(path));
  RETURN_IF_ERROR(database.CopyTo(copy));
  RETURN_IF_ERROR(copy.Script("DELETE FROM jobs WHERE state < 0"));
  Snapshot snapshot;
  RETURN_IF_ERROR(copy.Query(
      "SELECT DISTINCT digest, '', digest FROM files UNION ALL"
      " SELECT DISTINCT shards.folder, checkpoint, digest FROM shards"
      " JOIN checkpoints USING (job, run, step) WHERE NOT damaged",
      {}, [&](const Database::Row& row) {
        const Holds::Item item = {std::string(row.Bytes(0)), std::string(row.Bytes(1))};
        if (snapshot.items.empty() || snapshot.items.back().name != item.name)
          snapshot.items.push_back(item);
        const std::string name(row.Bytes(2));
        v1::BackupResponse& file = snapshot.files.emplace_back();
        file.set_digest(DigestInName(name));
        file.set_path(item.checkpoint_id.empty()
                          ? PathInBackup(name)
                          : absl::StrCat("shards/", item.checkpoint_id, "/", file.digest()));
        file.mutable_source()->set_digest(file.digest());
        file.mutable_source()->set_checkpoint_id(item.checkpoint_id);
        file.mutable_source()->set_team(TeamInName(name));
        return absl::OkStatus();
      }));
  // The copy gets a new id. Otherwise a restored coordinator would take this one's checkpoints on
  // shared storage for its own leftovers, and remove them.
  RETURN_IF_ERROR(copy.Script(R"sql(
    UPDATE cluster SET id = lower(hex(randomblob(8))), storage = '';
    DELETE FROM promises;
    DELETE FROM held;
    DELETE FROM holds;
    DELETE FROM objects;
    DELETE FROM tokenised;
    UPDATE shards SET folder = 'shards/' || checkpoint;
    UPDATE checkpoints SET folder = shards.folder FROM shards
      WHERE (shards.job, shards.run, shards.step) = (checkpoints.job, checkpoints.run, checkpoints.step);
  )sql"));
  return snapshot;
}

using Sender = absl::FunctionRef<absl::Status(const v1::BackupResponse&)>;

absl::Status SendWithBytes(v1::BackupResponse message, const absl::StatusOr<StoredFile>& source,
                           const FileStore& files, Sender send) {
  message.clear_source();
  if (!IsLostFile(source.status())) RETURN_IF_ERROR(source.status());
  message.set_loss(source.status().message());
  RETURN_IF_ERROR(send(message));
  if (!source.ok()) return absl::OkStatus();
  message.Clear();
  absl::Status sent;
  absl::Status read = files.Read(*source, 0, source->bytes, [&](std::string_view bytes) {
    message.set_chunk(bytes);
    return sent = send(message);
  });
  // A damaged file is not an error of the backup. It arrives cut short, and the client reports that
  // it does not have its digest.
  return sent.ok() && IsLostFile(read) ? absl::OkStatus() : read;
}

}  // namespace

absl::StatusOr<v1::CollectGarbageResponse> CollectGarbage(const v1::CollectGarbageRequest& request,
                                                          Components& components) {
  const std::optional<absl::Duration> age =
      request.has_older_than() ? FromProto(request.older_than()) : components.retention;
  if (age && *age < absl::ZeroDuration()) return BadInput("older_than is negative");
  const absl::Time limit = age ? absl::Now() - *age : absl::InfinitePast();
  ASSIGN_OR_RETURN(const std::vector<std::string> jobs, components.stores.jobs().EndedBy(limit));
  InputStore& inputs = components.files.inputs();
  ASSIGN_OR_RETURN(const auto files, inputs.ListUnused({jobs.begin(), jobs.end()}));

  v1::CollectGarbageResponse gone;
  gone.set_files(0);
  gone.set_size_bytes(0);
  for (const std::string& job : jobs) {
    if (components.is_closing) return absl::UnavailableError("the coordinator is stopping");
    ASSIGN_OR_RETURN(const int64_t bytes, components.stores.checkpoints().BytesOfJob(job));
    const absl::Status deleted = request.dry_run()
                                     ? absl::OkStatus()
                                     : components.cluster->job_requests().Delete(job, limit);
    // Somebody has deleted or resumed it meanwhile.
    if (absl::IsNotFound(deleted) || absl::IsFailedPrecondition(deleted)) continue;
    RETURN_IF_ERROR(deleted);
    if (!request.dry_run()) LogEvent("job_deleted", "for its age", {{"job", job}});
    gone.add_jobs(job);
    gone.set_size_bytes(gone.size_bytes() + bytes);
  }
  // The rows of the deleted jobs must be gone before their inputs count as unused.
  if (!request.dry_run()) components.janitor.CatchUp();
  for (const StoredFile& file : files) {
    if (!request.dry_run()) {
      RETURN_IF_ERROR(components.janitor.DiscardInput(file.name));
      if (inputs.Find(file.name).ok()) continue;
    }
    gone.set_files(gone.files() + 1);
    gone.set_size_bytes(gone.size_bytes() + file.bytes);
  }
  if (!request.dry_run()) RETURN_IF_ERROR(inputs.DropExpiredReservations());
  return gone;
}

absl::Status Backup(const v1::BackupRequest& request, Components& components, Sender send) {
  FileStore& files = components.files;
  const bool only_lists = !request.hold().empty();
  const Holds::Id hold = {"", only_lists ? request.hold() : "backup-" + RandomHex()};
  const absl::Cleanup release = [&] {
    if (!only_lists) files.holds().End(hold).IgnoreError();
  };
  const Chore renewer(files.holds().duration() / 4, [&] {
    if (!only_lists) files.holds().Renew(hold).IgnoreError();
  });

  const Path folder = files.scratch() / RandomHex();
  RETURN_IF_ERROR(MakeFolder(folder));
  const absl::Cleanup tidy = [&] { Remove(folder); };
  const Path path = folder / kDatabaseFile;
  Snapshot snapshot;
  RETURN_IF_ERROR(files.holds().TakeListed(hold, [&]() -> absl::StatusOr<std::vector<Holds::Item>> {
    ASSIGN_OR_RETURN(snapshot, TakeSnapshot(components.stores.database(), path));
    return snapshot.items;
  }));

  v1::BackupResponse database;
  database.set_path(kDatabaseFile);
  ASSIGN_OR_RETURN(*database.mutable_digest(), DigestOfFile(path));
  ASSIGN_OR_RETURN(const File copy, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const int64_t bytes, copy.Size());
  RETURN_IF_ERROR(SendWithBytes(database, StoredFile{kDatabaseFile, bytes, path}, files, send));
  for (const v1::BackupResponse& file : snapshot.files) {
    RETURN_IF_ERROR(only_lists ? send(file)
                               : SendWithBytes(file, files.Find(file.source(), ""), files, send));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
