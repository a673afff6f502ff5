#include "coordinator/api/maintenance.h"

#include "absl/cleanup/cleanup.h"
#include "common/formats/state_folder.h"
#include "common/io/digest.h"
#include "common/log.h"
#include "common/proto_time.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::StatusOr<int64_t> CheckpointBytes(const std::string& job, SharedDatabase& database) {
  ASSIGN_OR_RETURN(const auto summaries,
                   database.Messages<v1::CheckpointSummary>(
                       "SELECT summary FROM checkpoints WHERE job = ? AND folder != ''", {job}));
  int64_t bytes = 0;
  for (const v1::CheckpointSummary& summary : summaries) bytes += summary.size_bytes();
  return bytes;
}

struct BackupFile {
  std::string name;
  std::string digest;
  Path source;
};

// Writes the database as a restored state folder should have it, and returns the files it names.
absl::StatusOr<std::vector<BackupFile>> Snapshot(Parts& parts, const Path& path) {
  ASSIGN_OR_RETURN(Database copy, Database::Open(path));
  RETURN_IF_ERROR(parts.store.shared().CopyTo(copy));
  std::vector<BackupFile> files;
  RETURN_IF_ERROR(
      copy.Query("SELECT DISTINCT 'files/' || digest, digest, '' FROM files UNION ALL"
                 " SELECT 'shards/' || checkpoint || '/' || digest, digest, shards.folder"
                 " FROM shards JOIN checkpoints USING (job, run, step) WHERE NOT damaged",
                 {}, [&](const Database::Row& row) {
                   const std::string folder(row.Bytes(2));
                   const Path home = folder.empty() ? parts.storage.inputs().files().folder()
                                                    : parts.storage.Locate(folder);
                   files.push_back(
                       {std::string(row.Bytes(0)), std::string(row.Bytes(1)), home / row.Bytes(1)});
                   return absl::OkStatus();
                 }));
  // With the same id, a restored coordinator would sweep this one's shared checkpoint folder.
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
                                                          Parts& parts) {
  const std::optional<absl::Duration> age =
      request.has_older_than() ? FromProto(request.older_than()) : parts.retention;
  if (age && *age < absl::ZeroDuration()) return BadInput("older_than is negative");
  const absl::Time limit = age ? absl::Now() - *age : absl::InfinitePast();
  ASSIGN_OR_RETURN(const std::vector<std::string> jobs, parts.store.EndedBy(limit));
  InputStore& inputs = parts.storage.inputs();
  ASSIGN_OR_RETURN(const auto files, inputs.Unwanted({jobs.begin(), jobs.end()}));

  v1::CollectGarbageResponse gone;
  gone.set_files(0);
  gone.set_size_bytes(0);
  for (const std::string& job : jobs) {
    if (parts.is_closing) return absl::UnavailableError("the coordinator is stopping");
    ASSIGN_OR_RETURN(const int64_t bytes, CheckpointBytes(job, parts.store.shared()));
    const absl::Status deleted =
        request.dry_run() ? absl::OkStatus() : parts.cluster->DeleteJob(job, limit);
    // Somebody has deleted or resumed it meanwhile.
    if (absl::IsNotFound(deleted) || absl::IsFailedPrecondition(deleted)) continue;
    RETURN_IF_ERROR(deleted);
    if (!request.dry_run()) LogEvent("job_deleted", "for its age", {{"job", job}});
    gone.add_jobs(job);
    gone.set_size_bytes(gone.size_bytes() + bytes);
  }
  for (const DigestStore::Stored& file : files) {
    if (!request.dry_run()) {
      // Its blocks are freed when it is closed, which may take long and so comes after the turn.
      const absl::StatusOr<File> open = File::OpenToRead(inputs.files().folder() / file.digest);
      // Within a turn, no job is between finding its inputs and naming them.
      const SharedCluster::Turn turn(parts.cluster);
      inputs.Discard(file.digest);
      if (inputs.files().Find(file.digest).ok()) continue;
    }
    gone.set_files(gone.files() + 1);
    gone.set_size_bytes(gone.size_bytes() + file.bytes);
  }
  if (!request.dry_run()) RETURN_IF_ERROR(inputs.ForgetLapsedPromises());
  return gone;
}

absl::Status Backup(Parts& parts, absl::FunctionRef<absl::Status(const v1::BackupResponse&)> send) {
  std::optional<InputStore::Hold> hold(parts.storage.inputs());
  // The turn that ends the hold also removes all that has waited for it.
  const absl::Cleanup release = [&] {
    const SharedCluster::Turn turn(parts.cluster);
    hold.reset();
  };
  const Path folder = parts.storage.scratch() / RandomHex();
  RETURN_IF_ERROR(MakeFolder(folder));
  const absl::Cleanup tidy = [&] { Remove(folder); };
  ASSIGN_OR_RETURN(std::vector<BackupFile> files, Snapshot(parts, folder / kDatabaseFile));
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
    // A file that cannot be read to its end arrives without its digest, and is named for that.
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
