#include "coordinator/api/maintenance.h"

#include "absl/cleanup/cleanup.h"
#include "common/formats/state_folder.h"
#include "common/io/digest.h"
#include "common/log.h"
#include "common/proto_time.h"
#include "common/status.h"

namespace lockstep {
namespace {

struct BackupFile {
  std::string name;
  std::string digest;
  Path source;
};

// Writes a copy of the database to `path`, changed as a restored state folder needs it. Returns the
// files that it names.
absl::StatusOr<std::vector<BackupFile>> Snapshot(Components& components, const Path& path) {
  ASSIGN_OR_RETURN(Database copy, Database::Open(path));
  RETURN_IF_ERROR(components.stores.database().CopyTo(copy));
  std::vector<BackupFile> files;
  RETURN_IF_ERROR(
      copy.Query("SELECT DISTINCT 'files/' || digest, digest, '' FROM files UNION ALL"
                 " SELECT 'shards/' || checkpoint || '/' || digest, digest, shards.folder"
                 " FROM shards JOIN checkpoints USING (job, run, step) WHERE NOT damaged",
                 {}, [&](const Database::Row& row) {
                   const std::string folder(row.Bytes(2));
                   const Path home = folder.empty() ? components.files.inputs().files().folder()
                                                    : components.files.Locate(folder);
                   files.push_back(
                       {std::string(row.Bytes(0)), std::string(row.Bytes(1)), home / row.Bytes(1)});
                   return absl::OkStatus();
                 }));
  // The copy gets a new id. Otherwise a restored coordinator would take this one's checkpoints on
  // shared storage for its own leftovers, and remove them.
  RETURN_IF_ERROR(copy.Script(R"sql(
    UPDATE cluster SET id = lower(hex(randomblob(8)));
    DELETE FROM promises;
    UPDATE shards SET folder = 'shards/' || checkpoint;
    UPDATE checkpoints SET folder = shards.folder FROM shards
      WHERE (shards.job, shards.run, shards.step) = (checkpoints.job, checkpoints.run, checkpoints.step);
  )sql"));
  return files;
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
  for (const DigestStore::Stored& file : files) {
    if (!request.dry_run()) {
      // Freeing a large file's blocks takes long. Keeping it open delays that until after the lock.
      const absl::StatusOr<File> open = File::OpenToRead(inputs.files().folder() / file.digest);
      // With the cluster locked, no new job is between finding its inputs and being stored.
      const SharedCluster::Lock lock(components.cluster);
      inputs.RemoveIfUnused(file.digest);
      if (inputs.files().Find(file.digest).ok()) continue;
    }
    gone.set_files(gone.files() + 1);
    gone.set_size_bytes(gone.size_bytes() + file.bytes);
  }
  if (!request.dry_run()) RETURN_IF_ERROR(inputs.DropExpiredReservations());
  return gone;
}

absl::Status Backup(Components& components,
                    absl::FunctionRef<absl::Status(const v1::BackupResponse&)> send) {
  std::optional<InputStore::RemovalPause> pause(components.files.inputs());
  // Releasing the cluster's lock also removes the folders that were discarded during the pause.
  const absl::Cleanup release = [&] {
    const SharedCluster::Lock lock(components.cluster);
    pause.reset();
  };
  const Path folder = components.files.scratch() / RandomHex();
  RETURN_IF_ERROR(MakeFolder(folder));
  const absl::Cleanup tidy = [&] { Remove(folder); };
  ASSIGN_OR_RETURN(std::vector<BackupFile> files, Snapshot(components, folder / kDatabaseFile));
  ASSIGN_OR_RETURN(const std::string digest, DigestOfFile(folder / kDatabaseFile));
  files.insert(files.begin(), {kDatabaseFile, digest, folder / kDatabaseFile});

  for (const BackupFile& file : files) {
    v1::BackupResponse message;
    message.set_path(file.name);
    message.set_digest(file.digest);
    const absl::StatusOr<File> source = File::OpenToRead(file.source);
    message.set_loss(source.status().message());
    RETURN_IF_ERROR(send(message));
    if (!source.ok()) continue;
    message.Clear();
    // A read error is not an error of the backup. The file then arrives cut short, and the client
    // reports that it does not have its digest.
    absl::Status sent;
    source
        ->StreamAll([&](std::string_view bytes) {
          message.set_chunk(bytes);
          return sent = send(message);
        })
        .IgnoreError();
    RETURN_IF_ERROR(sent);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
