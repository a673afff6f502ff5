#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/checkpoint_store.h"
#include "coordinator/store/job_store.h"
#include "coordinator/store/result_store.h"
#include "coordinator/store/step_store.h"

namespace lockstep {

// The files that a transaction has left unreferenced. The caller removes them.
struct UnusedFiles {
  std::vector<std::string> input_names;
  std::vector<std::string> sealed_folders;
};

// The stores of jobs, results, steps and checkpoints, and the transactions that span several of
// them. Thread-safe.
class Stores {
 public:
  // `database` must have been migrated, and must outlive this object.
  explicit Stores(Database& database, DiskReserve reserve = DiskReserve(), Path spool_folder = {})
      : database_(database, std::move(reserve)), steps_(database_, std::move(spool_folder)) {}

  JobStore& jobs() { return jobs_; }
  ResultStore& results() { return results_; }
  StepStore& steps() { return steps_; }
  CheckpointStore& checkpoints() { return checkpoints_; }
  // The stores of inputs, teams, workers and tokens are built on this connection too.
  SharedDatabase& database() { return database_; }

  // Saves the job, and forgets what the run with index `run` reported after `step`, where `attempt`
  // starts.
  absl::Status RewindRun(ActiveJob& active, int run, std::string_view attempt, int step);

  // Stores the results and checkpoint parts of a report, in several short transactions. Storing it
  // again is harmless, and a report of an attempt that another has replaced is dropped. Calls for
  // one job must not overlap.
  //
  // The last few reports may be lost if the host goes down. That leaves a gap in their sequence
  // numbers, on which the cluster restarts the run from its checkpoint.
  //
  // `shows_difference` is set to whether the report has a step in which a candidate first differs.
  absl::Status AddReport(const ReportOrigin& origin, const v1::Report& report,
                         bool* shows_difference = nullptr);

  // Saves the job with a new checkpoint, and keeps `keep` undamaged ones and the run's best. It
  // also keeps those from which a replay starts, or would start.
  absl::StatusOr<UnusedFiles> CommitCheckpoint(ActiveJob& active, int run,
                                               const SavedCheckpoint& checkpoint, int keep);
  // Saves a new job as JobStore::Insert does, with one of `starts` as each run's first checkpoint.
  // Those share their folder with another job's checkpoint, which the caller must hold meanwhile.
  absl::Status InsertFork(ActiveJob& active, std::string_view request_key,
                          std::span<const std::string> input_names,
                          std::span<const SavedCheckpoint> starts);

  // Deletes some rows of a job that is marked as deleted, in one short transaction. Returns nothing
  // if there is no such job. This works on a full disk too.
  absl::StatusOr<std::optional<UnusedFiles>> PurgeSome();

  // Returns the folders of all checkpoints, and those of the open attempts, which are named by
  // their ids.
  absl::StatusOr<std::set<std::string>> FoldersInUse();
  // Returns a random id that tells this coordinator's files from another's on shared storage.
  absl::StatusOr<std::string> ClusterId();

 private:
  SharedDatabase database_;
  JobStore jobs_{database_};
  ResultStore results_{database_};
  StepStore steps_;
  CheckpointStore checkpoints_{database_};
};

}  // namespace lockstep
