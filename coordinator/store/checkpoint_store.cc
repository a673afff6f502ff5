#include "coordinator/store/checkpoint_store.h"

#include "absl/strings/str_join.h"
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

void CheckpointStore::PrepareParts(std::string_view job, int run, const v1::Report& report,
                                   RowWrites& writes) {
  for (const v1::CheckpointPart& part : report.parts()) {
    const std::string bytes = part.checkpoint().SerializeAsString();
    writes.Add(bytes.size(),
               [=, step = part.checkpoint().step(), rank = part.rank()](Database& to) {
                 return to.Execute("REPLACE INTO parts VALUES (?, ?, ?, ?, ?)",
                                   {job, run, step, rank, Blob{bytes}});
               });
  }
}

absl::Status CheckpointStore::DropParts(Database& transaction, std::string_view job, int run) {
  return transaction.Execute("DELETE FROM parts WHERE job = ? AND run = ?", {job, run});
}

absl::StatusOr<std::vector<std::string>> CheckpointStore::Add(Database& transaction,
                                                              std::string_view job, int run,
                                                              const SavedCheckpoint& checkpoint,
                                                              const Retention& keep) {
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
          "WITH kept AS (SELECT step FROM checkpoints WHERE job = ?1 AND run = ?2 AND NOT damaged"
          " ORDER BY step >= ?6 OR step % ?5 = 0 DESC, step DESC LIMIT ?3)"
          " DELETE FROM checkpoints WHERE job = ?1 AND run = ?2 AND step != ?4"
          " AND (SELECT count(*) FROM kept) = ?3 AND step NOT IN kept"
          " AND NOT instr(?7, ',' || step || ',')"
          " AND (NOT damaged OR step < (SELECT min(step) FROM kept)) RETURNING folder",
          {job, run, keep.count, keep.best_step, keep.period, step,
           "," + absl::StrJoin(keep.replayed, ",") + ","}));
  dropped.insert(dropped.end(), older.begin(), older.end());
  return RealFolders(std::move(dropped));
}

absl::Status CheckpointStore::MarkDamaged(std::string_view job, int run,
                                          const v1::CheckpointSummary& summary) {
  return database_.Execute(
      "UPDATE checkpoints SET damaged = 1, summary = ? WHERE job = ? AND run = ? AND step = ?",
      {Blob{summary.SerializeAsString()}, job, run, summary.step()});
}

absl::StatusOr<std::optional<v1::Checkpoint>> CheckpointStore::MergeCompleteParts(
    std::string_view job, int run, int ranks) {
  ASSIGN_OR_RETURN(
      const auto parts,
      database_.ReadMessages<v1::Checkpoint>(
          "SELECT message FROM parts WHERE job = ?1 AND run = ?2 AND step = (SELECT step FROM parts"
          " WHERE job = ?1 AND run = ?2 GROUP BY step HAVING count(*) = ?3 ORDER BY step LIMIT 1)"
          " ORDER BY rank",
          {job, run, ranks}));
  std::optional<v1::Checkpoint> merged;
  for (const v1::Checkpoint& part : parts) (merged ? *merged : merged.emplace()).MergeFrom(part);
  return merged;
}

absl::StatusOr<std::optional<SavedCheckpoint>> CheckpointStore::Get(std::string_view job, int run,
                                                                    std::optional<int> step) {
  std::optional<SavedCheckpoint> found;
  std::string manifest;
  RETURN_IF_ERROR(database_.Read(
      "SELECT message, summary, folder FROM checkpoints WHERE job = ? AND run = ?"
      " AND iif(?, step = ?, NOT damaged) ORDER BY step DESC LIMIT 1",
      {job, run, int64_t{step.has_value()}, step.value_or(0)}, [&](const Database::Row& row) {
        found.emplace().folder = row.Bytes(2);
        manifest = row.Bytes(0);
        return row.Parse(1, found->summary);
      }));
  if (found) RETURN_IF_ERROR(ParseStored(manifest, found->manifest));
  return found;
}

absl::StatusOr<int> CheckpointStore::NewestStep(std::string_view job, int run, int limit) {
  int step = 0;
  RETURN_IF_ERROR(
      database_.Read("SELECT max(step) FROM checkpoints WHERE job = ? AND run = ? AND NOT damaged"
                     " AND step < ?",
                     {job, run, limit}, [&](const Database::Row& row) {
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
                       "SELECT summary FROM checkpoints AS own WHERE job = ?1 AND folder != ''"
                       " AND NOT EXISTS (SELECT 1 FROM checkpoints JOIN jobs ON id = job"
                       " WHERE folder = own.folder AND job != ?1 AND state >= 0)",
                       {job}));
  int64_t bytes = 0;
  for (const v1::CheckpointSummary& summary : summaries) bytes += summary.size_bytes();
  return bytes;
}

absl::StatusOr<std::string> CheckpointStore::FolderOfShard(std::string_view digest,
                                                           std::string_view checkpoint_id,
                                                           std::string_view team) {
  ASSIGN_OR_RETURN(
      const std::vector<std::string> folders,
      database_.ReadTexts(
          "SELECT folder FROM shards CROSS JOIN jobs ON id = job"
          " WHERE digest = ?1 AND ?2 IN ('', checkpoint) AND ?3 IN ('', team)"
          " UNION ALL SELECT name FROM held WHERE checkpoint = ?2 AND ?3 IN ('', team)"
          " UNION ALL SELECT folder FROM tokenised WHERE checkpoint = ?2 AND ?3 = '' LIMIT 1",
          {digest, checkpoint_id, team}));
  return folders.empty() ? "" : folders[0];
}

absl::StatusOr<std::vector<std::string>> CheckpointStore::AllFolders() {
  return RealFolders(database_.ReadTexts(
      "SELECT folder FROM checkpoints UNION ALL SELECT folder FROM tokenised", {}));
}

absl::StatusOr<bool> CheckpointStore::IsFolderInUse(std::string_view folder) {
  ASSIGN_OR_RETURN(const auto users,
                   database_.ReadTexts("SELECT 1 FROM checkpoints WHERE folder = ?1"
                                       " UNION ALL SELECT 1 FROM tokenised WHERE folder = ?1",
                                       {folder}));
  return !users.empty();
}

absl::Status CheckpointStore::AddTokens(std::string_view job, std::string_view key,
                                        std::string_view digest, const std::string& folder) {
  return database_.Execute("INSERT INTO tokenised VALUES (?, ?, ?, ?, ?)",
                           {job, key, digest, Path(folder).filename().string(), folder});
}

absl::StatusOr<std::optional<v1::LocateFileRequest>> CheckpointStore::FindTokens(
    std::string_view job, std::string_view key) {
  std::optional<v1::LocateFileRequest> source;
  RETURN_IF_ERROR(
      database_.Read("SELECT digest, checkpoint FROM tokenised WHERE job = ? AND key = ?",
                     {job, key}, [&](const Database::Row& row) {
                       source.emplace().set_digest(row.Bytes(0));
                       source->set_checkpoint_id(row.Bytes(1));
                       return absl::OkStatus();
                     }));
  return source;
}

absl::StatusOr<std::vector<std::string>> CheckpointStore::DropTokens(
    std::string_view checkpoint_id) {
  return database_.ExecuteForTexts("DELETE FROM tokenised WHERE checkpoint = ? RETURNING folder",
                                   {checkpoint_id});
}

absl::StatusOr<std::vector<std::string>> CheckpointStore::DropTokensOfSucceededJobs() {
  const std::string rows = " FROM tokenised WHERE (SELECT state FROM jobs WHERE id = job) = ?";
  // The janitor calls this every second, so it writes only if there is something to drop.
  ASSIGN_OR_RETURN(const auto found,
                   database_.ReadTexts("SELECT 1" + rows + " LIMIT 1", {int64_t{v1::SUCCEEDED}}));
  if (found.empty()) return found;
  return database_.ExecuteForTexts("DELETE" + rows + " RETURNING folder", {int64_t{v1::SUCCEEDED}});
}

}  // namespace lockstep
