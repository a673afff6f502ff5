#include "coordinator/store/stores.h"

#include <algorithm>
#include <array>

#include "common/spec/job_state.h"
#include "common/status.h"

namespace lockstep {

namespace {

// Deletes as many rows of a job as one transaction should, and the job itself once it has no
// others.
absl::Status PurgeRows(Database& transaction, const std::string& job, UnusedFiles& unused) {
  struct Table {
    const char* name;
    // How many of its rows take a few milliseconds to delete.
    int64_t rows_at_once;
    // The column that names a file or folder, and where those names go.
    const char* column = "1";
    std::vector<std::string>* names = nullptr;
  };
  const std::array tables = std::to_array<Table>({
      {"checkpoints", 1, "folder", &unused.sealed_folders},
      {"tokenised", 100, "folder", &unused.sealed_folders},
      {"files", 500, "digest", &unused.input_names},
      {"parts", 50},
      {"observations", 2},
      {"layouts", 10},
      {"traces", 2},
      {"timelines", 1},
      {"memory", 20},
      {"metrics", 400},
      {"steps", 400},
      {"logs", 500},
      {"events", 400},
  });
  double work = 0;
  for (const Table& table : tables) {
    ASSIGN_OR_RETURN(
        const auto deleted,
        transaction.QueryTexts(
            absl::StrCat("DELETE FROM ", table.name, " WHERE rowid IN (SELECT rowid FROM ",
                         table.name, " WHERE job = ? LIMIT ?) RETURNING ", table.column),
            {job, table.rows_at_once}));
    if (table.names != nullptr) std::ranges::copy(deleted, std::back_inserter(*table.names));
    work += static_cast<double>(deleted.size()) / static_cast<double>(table.rows_at_once);
    if (work >= 1) return absl::OkStatus();
  }
  // The schema's foreign keys delete the job's few rows in the other tables.
  return transaction.Execute("DELETE FROM jobs WHERE id = ?", {job});
}

}  // namespace

absl::Status Stores::RewindRun(ActiveJob& active, int run, std::string_view attempt, int step) {
  database_.RefillReserve();
  return jobs_.SaveWith(active, SharedDatabase::WriteMode::kDurable, [&](Database& transaction) {
    RETURN_IF_ERROR(ResultStore::Rewind(transaction, active.job.id(), run, attempt, step));
    return CheckpointStore::DropParts(transaction, active.job.id(), run);
  });
}

absl::Status Stores::AddReport(const ReportOrigin& origin, const v1::Report& report,
                               bool* shows_difference) {
  RowWrites writes;
  ASSIGN_OR_RETURN(const StepStore::Prepared steps,
                   steps_.Prepare(origin.job, origin.run, report, writes));
  if (shows_difference != nullptr) *shows_difference = steps.shows_difference;
  ResultStore::Prepare(origin, report, writes);
  CheckpointStore::PrepareParts(origin.job.id(), origin.run, report, writes);
  for (const std::vector<RowWrites::Write>& some : writes.transactions()) {
    RETURN_IF_ERROR(database_.Write(SharedDatabase::WriteMode::kLazy, [&](Database& transaction) {
      ASSIGN_OR_RETURN(const bool is_current, ResultStore::IsCurrent(transaction, origin));
      if (!is_current) return absl::OkStatus();
      for (const RowWrites::Write& write : some) RETURN_IF_ERROR(write(transaction));
      return absl::OkStatus();
    }));
  }
  steps.conclude();
  return absl::OkStatus();
}

absl::StatusOr<UnusedFiles> Stores::CommitCheckpoint(ActiveJob& active, int run,
                                                     const SavedCheckpoint& checkpoint, int keep) {
  const v1::Run& saving = active.job.runs(run);
  const auto& settings = saving.spec().checkpoint();
  // A save for a new lowest loss must not push out the checkpoints that the user has asked for.
  CheckpointStore::Retention retention = {keep, saving.best_step(),
                                          settings.keep_best() ? std::max(settings.every(), 1) : 1};
  for (const int partner : PartnersOf(active.job, run)) {
    const int candidate = std::max(run, partner);
    if (active.job.runs(candidate).verdict()) continue;
    ASSIGN_OR_RETURN(const std::optional<int> step,
                     steps_.FirstDifference(active.job.id(), candidate, /*in_batch=*/false));
    if (!step) continue;
    ASSIGN_OR_RETURN(const int before, checkpoints_.NewestStep(active.job.id(), run, *step));
    retention.replayed.push_back(before);
  }
  for (const v1::Run& probe : active.job.runs()) {
    const v1::Probe::Start& start = probe.probe().start();
    if (start.step() > 0 && start.run() == run && !IsFinal(probe.state()))
      retention.replayed.push_back(start.step());
  }
  UnusedFiles unused;
  const auto commit = [&](Database& transaction) {
    ASSIGN_OR_RETURN(unused.sealed_folders, CheckpointStore::Add(transaction, active.job.id(), run,
                                                                 checkpoint, retention));
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(jobs_.SaveWith(active, SharedDatabase::WriteMode::kDurable, commit));
  return unused;
}

absl::Status Stores::InsertFork(ActiveJob& active, std::string_view request_key,
                                std::span<const std::string> input_names,
                                std::span<const SavedCheckpoint> starts) {
  return jobs_.Insert(active, request_key, input_names, [&](Database& transaction) {
    for (int run = 0; run < std::ssize(starts); ++run) {
      RETURN_IF_ERROR(
          CheckpointStore::Add(transaction, active.job.id(), run, starts[run], {}).status());
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<std::optional<UnusedFiles>> Stores::PurgeSome() {
  ASSIGN_OR_RETURN(const auto jobs,
                   database_.ReadTexts("SELECT id FROM jobs WHERE state < 0 LIMIT 1", {}));
  if (jobs.empty()) return std::nullopt;
  UnusedFiles unused;
  RETURN_IF_ERROR(database_.Write(SharedDatabase::WriteMode::kUrgent, [&](Database& transaction) {
    return PurgeRows(transaction, jobs[0], unused = {});
  }));
  // A checkpoint of schema version 1 has no folder of its own.
  std::erase(unused.sealed_folders, "");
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
