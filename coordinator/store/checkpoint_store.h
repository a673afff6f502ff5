#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/row_writes.h"
#include "coordinator/store/shared_database.h"
#include "lockstep/v1/file_service.pb.h"
#include "lockstep/v1/job_service.pb.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

struct SavedCheckpoint {
  v1::Checkpoint manifest;
  v1::CheckpointSummary summary;
  // The sealed folder that holds its shards. It is empty for a checkpoint of schema version 1,
  // whose shards lie among the uploaded inputs.
  std::string folder;
};

// Stores the manifests of checkpoints. FileStore holds their shards. Thread-safe.
//
// Each rank reports its part of a manifest. Once all parts of a step have arrived, they are merged
// and replaced by one checkpoint. A run is identified by its job's id and its index in `Job.runs`.
class CheckpointStore {
 public:
  // `database` must outlive the store.
  explicit CheckpointStore(SharedDatabase& database) : database_(database) {}

  // Adds to `writes` what stores a report's parts. `job` must outlive the writes.
  static void PrepareParts(std::string_view job, int run, const v1::Report& report,
                           RowWrites& writes);

  // Which of a run's undamaged checkpoints stay: `count` of them, and those of `best_step` and of
  // the steps in `replayed`. The newest comes first, then those whose step `period` divides, and
  // among equals the newer.
  struct Retention {
    int count = 1;
    int best_step = 0;
    int period = 1;
    std::vector<int> replayed = {};
  };

  // These two are steps of the transactions in Stores.
  static absl::Status DropParts(Database& transaction, std::string_view job, int run);
  // Stores a checkpoint in place of its parts, and drops those that `keep` does not cover.
  // Returns the folders of the checkpoints that were dropped.
  static absl::StatusOr<std::vector<std::string>> Add(Database& transaction, std::string_view job,
                                                      int run, const SavedCheckpoint& checkpoint,
                                                      const Retention& keep);
  // Marks the checkpoint of `summary.step()` as damaged, and replaces its summary.
  absl::Status MarkDamaged(std::string_view job, int run, const v1::CheckpointSummary& summary);

  // Merges the parts of the earliest step for which all of the run's `ranks` have reported one.
  absl::StatusOr<std::optional<v1::Checkpoint>> MergeCompleteParts(std::string_view job, int run,
                                                                   int ranks);
  // Returns the checkpoint of `step`, even if it is damaged. Without a step, it returns the newest
  // undamaged one.
  absl::StatusOr<std::optional<SavedCheckpoint>> Get(std::string_view job, int run,
                                                     std::optional<int> step);
  // Returns the step of the newest undamaged checkpoint before step `limit`, or 0 if there is none.
  absl::StatusOr<int> NewestStep(std::string_view job, int run, int limit = INT32_MAX);
  // Lists a run's checkpoints by step. The cursor is a step.
  absl::StatusOr<ListPage<v1::CheckpointSummary>> List(std::string_view job, int run,
                                                       int64_t cursor, int limit);
  // Returns the size of the tensors in the sealed folders that no job but this one has.
  absl::StatusOr<int64_t> BytesOfJob(std::string_view job);

  // Returns a folder that holds the shard with this digest, or "" if none does. Unless they are
  // empty, `checkpoint_id` limits the search to that checkpoint, and `team` to that team's jobs. A
  // checkpoint that was dropped is still found under a hold, and so are published tokens.
  absl::StatusOr<std::string> FolderOfShard(std::string_view digest, std::string_view checkpoint_id,
                                            std::string_view team = "");

  // Returns the folders of all checkpoints and published tokens.
  absl::StatusOr<std::vector<std::string>> AllFolders();

  // Whether a checkpoint or published tokens lie in the folder.
  absl::StatusOr<bool> IsFolderInUse(std::string_view folder);

  // Tokens that a worker has published are stored like a checkpoint of one shard.
  absl::Status AddTokens(std::string_view job, std::string_view key, std::string_view digest,
                         const std::string& folder);
  absl::StatusOr<std::optional<v1::LocateFileRequest>> FindTokens(std::string_view job,
                                                                  std::string_view key);

  // These forget the tokens in one folder, or those of the jobs that have succeeded,
  // and return their folders.
  absl::StatusOr<std::vector<std::string>> DropTokens(std::string_view checkpoint_id);
  absl::StatusOr<std::vector<std::string>> DropTokensOfSucceededJobs();

 private:
  SharedDatabase& database_;
};

}  // namespace lockstep
