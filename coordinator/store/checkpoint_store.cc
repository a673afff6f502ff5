#include "coordinator/store/checkpoint_store.h"

#include "common/status.h"

namespace lockstep {
namespace {

// A checkpoint of schema version 1 has no folder of its own.
absl::StatusOr<std::vector<std::string>> RealFolders(
    absl::StatusOr<std::vector<std::string>> folders) {
  if (folders.ok()) std::erase(*folders, "");
  return folders;
}

}  // namespace

absl::Status CheckpointStore::AddParts(Database& transaction, std::string_view job, int run,
                                       const v1::Report& report) {
  for (const v1::CheckpointPart& part : report.parts()) {
    RETURN_IF_ERROR(transaction.Execute("REPLACE INTO parts VALUES (?, ?, ?, ?, ?)",
                                        {job, run, part.checkpoint().step(), part.rank(),
                                         Blob{part.checkpoint().SerializeAsString()}}));
  }
  return absl::OkStatus();
}

absl::Status CheckpointStore::DropParts(Database& transaction, std::string_view job, int run) {
  return transaction.Execute("DELETE FROM parts WHERE job = ? AND run = ?", {job, run});
}

absl::StatusOr<std::vector<std::string>> CheckpointStore::Add(Database& transaction,
                                                              std::string_view job, int run,
                                                              const SavedCheckpoint& checkpoint,
                                                              int keep) {
  const v1::Checkpoint& manifest = checkpoint.manifest;
  const int step = manifest.step();
  RETURN_IF_ERROR(transaction.Execute("DELETE FROM parts WHERE job = ? AND run = ? AND step <= ?",
                                      {job, run, step}));
  ASSIGN_OR_RETURN(
      std::vector<std::string> dropped,
      transaction.QueryTexts(
          "DELETE FROM checkpoints WHERE job = ? AND run = ? AND step = ? RETURNING folder",
          {job, run, step}));
  RETURN_IF_ERROR(
      transaction.Execute("INSERT INTO checkpoints (job, run, step, message, summary, folder)"
                          " VALUES (?, ?, ?, ?, ?, ?)",
                          {job, run, step, Blob{manifest.SerializeAsString()},
                           Blob{checkpoint.summary.SerializeAsString()}, checkpoint.folder}));
  for (const v1::Checkpoint::Shard& shard : manifest.shards()) {
    RETURN_IF_ERROR(
        transaction.Execute("INSERT OR IGNORE INTO shards VALUES (?, ?, ?, ?, ?, ?)",
                            {job, run, step, shard.digest(), manifest.id(), checkpoint.folder}));
  }
  ASSIGN_OR_RETURN(
      const std::vector<std::string> older,
      transaction.QueryTexts(
          "DELETE FROM checkpoints WHERE job = ?1 AND run = ?2 AND step < (SELECT step FROM"
          " checkpoints WHERE job = ?1 AND run = ?2 AND NOT damaged ORDER BY step DESC"
          " LIMIT 1 OFFSET ?3) RETURNING folder",
          {job, run, keep - 1}));
  dropped.insert(dropped.end(), older.begin(), older.end());
  return RealFolders(std::move(dropped));
}

absl::StatusOr<std::vector<std::string>> CheckpointStore::FoldersOfJob(Database& transaction,
                                                                       std::string_view job) {
  return RealFolders(transaction.QueryTexts("SELECT folder FROM checkpoints WHERE job = ?", {job}));
}

absl::Status CheckpointStore::MarkDamaged(std::string_view job, int run,
                                          const v1::CheckpointSummary& summary) {
  return database_.Execute(
      "UPDATE checkpoints SET damaged = 1, summary = ? WHERE job = ? AND run = ? AND step = ?",
      {Blob{summary.SerializeAsString()}, job, run, summary.step()});
}

absl::StatusOr<std::optional<v1::Checkpoint>> CheckpointStore::MergeCompleteParts(
    std::string_view job, int run, int ranks) {
  std::optional<v1::Checkpoint> merged;
  RETURN_IF_ERROR(database_.Read(
      "SELECT message FROM parts WHERE job = ?1 AND run = ?2 AND step = (SELECT step FROM parts"
      " WHERE job = ?1 AND run = ?2 GROUP BY step HAVING count(*) = ?3 ORDER BY step LIMIT 1)"
      " ORDER BY rank",
      {job, run, ranks}, [&](const Database::Row& row) {
        v1::Checkpoint part;
        RETURN_IF_ERROR(row.Parse(0, part));
        (merged ? *merged : merged.emplace()).MergeFrom(part);
        return absl::OkStatus();
      }));
  return merged;
}

absl::StatusOr<std::optional<SavedCheckpoint>> CheckpointStore::Get(std::string_view job, int run,
                                                                    std::optional<int> step) {
  std::optional<SavedCheckpoint> found;
  RETURN_IF_ERROR(database_.Read(
      "SELECT message, summary, folder FROM checkpoints WHERE job = ? AND run = ?"
      " AND iif(?, step = ?, NOT damaged) ORDER BY step DESC LIMIT 1",
      {job, run, int64_t{step.has_value()}, step.value_or(0)}, [&](const Database::Row& row) {
        found.emplace().folder = row.Bytes(2);
        RETURN_IF_ERROR(row.Parse(0, found->manifest));
        return row.Parse(1, found->summary);
      }));
  return found;
}

absl::StatusOr<int> CheckpointStore::NewestStep(std::string_view job, int run) {
  int step = 0;
  RETURN_IF_ERROR(
      database_.Read("SELECT max(step) FROM checkpoints WHERE job = ? AND run = ? AND NOT damaged",
                     {job, run}, [&](const Database::Row& row) {
                       step = static_cast<int>(row.Integer(0));
                       return absl::OkStatus();
                     }));
  return step;
}

absl::StatusOr<ListPage<v1::CheckpointSummary>> CheckpointStore::List(std::string_view job, int run,
                                                                      int64_t cursor, int limit) {
  return database_.ReadPage<v1::CheckpointSummary>(
      "SELECT step, summary FROM checkpoints WHERE job = ? AND run = ? AND step > ? ORDER BY step",
      {job, run, cursor}, cursor, limit);
}

absl::StatusOr<int64_t> CheckpointStore::BytesOfJob(std::string_view job) {
  ASSIGN_OR_RETURN(const auto summaries,
                   database_.ReadMessages<v1::CheckpointSummary>(
                       "SELECT summary FROM checkpoints WHERE job = ? AND folder != ''", {job}));
  int64_t bytes = 0;
  for (const v1::CheckpointSummary& summary : summaries) bytes += summary.size_bytes();
  return bytes;
}

absl::StatusOr<std::string> CheckpointStore::FolderOfShard(std::string_view digest,
                                                           std::string_view checkpoint_id) {
  ASSIGN_OR_RETURN(
      const std::vector<std::string> folders,
      database_.ReadTexts(
          "SELECT folder FROM shards WHERE digest = ? AND ? IN ('', checkpoint) LIMIT 1",
          {digest, checkpoint_id}));
  return folders.empty() ? "" : folders[0];
}

absl::StatusOr<std::vector<std::string>> CheckpointStore::AllFolders() {
  return RealFolders(database_.ReadTexts("SELECT folder FROM checkpoints", {}));
}

}  // namespace lockstep
