#include "coordinator/store/stores.h"

#include "common/status.h"

namespace lockstep {

absl::Status Stores::RewindRun(ActiveJob& active, int run, int step) {
  database_.RefillReserve();
  return jobs_.SaveWith(active, SharedDatabase::WriteMode::kDurable, [&](Database& transaction) {
    RETURN_IF_ERROR(ResultStore::DropAfter(transaction, active.job.id(), run, step));
    return CheckpointStore::DropParts(transaction, active.job.id(), run);
  });
}

absl::Status Stores::AddReport(ActiveJob& active, int run, const v1::Report& report) {
  return jobs_.SaveWith(active, SharedDatabase::WriteMode::kLazy, [&](Database& transaction) {
    RETURN_IF_ERROR(ResultStore::Add(transaction, active.job, run, report));
    return CheckpointStore::AddParts(transaction, active.job.id(), run, report);
  });
}

absl::StatusOr<UnusedFiles> Stores::CommitCheckpoint(ActiveJob& active, int run,
                                                     const SavedCheckpoint& checkpoint, int keep) {
  UnusedFiles unused;
  const auto commit = [&](Database& transaction) {
    ASSIGN_OR_RETURN(unused.sealed_folders,
                     CheckpointStore::Add(transaction, active.job.id(), run, checkpoint, keep));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(jobs_.SaveWith(active, SharedDatabase::WriteMode::kDurable, commit));
  return unused;
}

absl::StatusOr<UnusedFiles> Stores::DeleteJob(std::string_view id) {
  UnusedFiles unused;
  const auto erase = [&](Database& transaction) {
    ASSIGN_OR_RETURN(unused.sealed_folders, CheckpointStore::FoldersOfJob(transaction, id));
    ASSIGN_OR_RETURN(unused.input_digests, JobStore::Delete(transaction, id));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(database_.Write(SharedDatabase::WriteMode::kUrgent, erase));
  return unused;
}

absl::StatusOr<std::set<std::string>> Stores::FoldersInUse() {
  ASSIGN_OR_RETURN(const std::vector<std::string> sealed, checkpoints_.AllFolders());
  ASSIGN_OR_RETURN(const std::vector<ActiveJob> unfinished, jobs_.Unfinished());
  std::set<std::string> folders(sealed.begin(), sealed.end());
  for (const ActiveJob& active : unfinished) {
    for (const v1::AttemptRecord& attempt : active.record.attempts()) folders.insert(attempt.id());
  }
  return folders;
}

absl::StatusOr<std::string> Stores::ClusterId() {
  ASSIGN_OR_RETURN(const auto ids, database_.ReadTexts("SELECT id FROM cluster", {}));
  if (ids.empty() || ids[0].empty()) return absl::DataLossError("the job database has lost its id");
  return ids[0];
}

}  // namespace lockstep
