#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/active_job.h"
#include "coordinator/store/shared_database.h"

namespace lockstep {

// Jobs and their results in SQLite. Each write is atomic, and all but Record are durable.
// Thread-safe.
class JobStore {
 public:
  // Consecutive items, and the cursor from which to ask for those that follow.
  template <typename Item>
  struct Page {
    std::vector<Item> items;
    int64_t cursor = 0;
    bool more = false;
  };

  struct SavedCheckpoint {
    v1::Checkpoint manifest;
    v1::CheckpointSummary summary;
    // As Premises::Seal gave it. Empty if the shards lie among the inputs.
    std::string folder;
  };

  // What no row names any longer.
  struct Garbage {
    std::vector<std::string> inputs;
    std::vector<std::string> folders;
  };

  // `database` must be migrated, and outlive the store.
  JobStore(Database& database, Reserve reserve)
      : database_(database), shared_(database, std::move(reserve)) {}

  // For the tables that are not about jobs.
  SharedDatabase& shared() { return shared_; }

  // Each of these also stores the job as it is, and leaves it clean if it succeeds.
  absl::Status Insert(ActiveJob& active, std::string_view request_id);
  // This one, like Delete, still works on a full disk.
  absl::Status Update(ActiveJob& active);
  // Forgets what run number `run` did after `step`.
  absl::Status Rewind(ActiveJob& active, int run, int step);
  // Adds what the report tells of it. If the host goes down, the last few may be lost. The gap in
  // the workers' numbers then shows, and the run goes on from its checkpoint.
  absl::Status Record(ActiveJob& active, int run, const v1::Report& report);
  // Puts a checkpoint in place of its parts, and drops those before the newest `keep` good ones.
  absl::StatusOr<Garbage> Commit(ActiveJob& active, int run, const SavedCheckpoint& checkpoint,
                                 int keep);

  absl::Status MarkDamaged(std::string_view id, int run, const v1::CheckpointSummary& summary);
  absl::StatusOr<Garbage> Delete(std::string_view id);

  // Tells this database's files from those of another on the same storage.
  absl::StatusOr<std::string> ClusterId();
  // NotFound for an unknown id.
  absl::StatusOr<ActiveJob> Get(std::string_view id);
  absl::StatusOr<std::optional<v1::Job>> FindByRequest(std::string_view request_id);
  // Oldest first.
  absl::StatusOr<std::vector<ActiveJob>> Unfinished();
  // The ids of the finished jobs that ended by `time`, but for those with the label `keep: true`.
  absl::StatusOr<std::vector<std::string>> EndedBy(absl::Time time);
  // By team and state.
  absl::StatusOr<std::map<std::pair<std::string, v1::State>, int64_t>> CountJobs();
  // Those stored since the coordinator started.
  std::map<v1::Event::Kind, int64_t> CountEvents();

  // The first step of which a run has a part from each of `ranks`, with those parts merged.
  absl::StatusOr<std::optional<v1::Checkpoint>> WholeCheckpoint(std::string_view id, int run,
                                                                int ranks);
  // That of `step`, or else the newest good one.
  absl::StatusOr<std::optional<SavedCheckpoint>> GetCheckpoint(std::string_view id, int run,
                                                               std::optional<int> step);
  // Of the newest good checkpoint, or 0.
  absl::StatusOr<int> CheckpointStep(std::string_view id, int run);
  // The folder that has a shard, of the given checkpoint unless that is empty; or else "".
  absl::StatusOr<std::string> FolderOfShard(std::string_view digest, std::string_view checkpoint);
  // Those of the checkpoints, and the ids of the attempts.
  absl::StatusOr<std::set<std::string>> FoldersInUse();

  absl::StatusOr<std::optional<v1::Observation>> GetObservation(std::string_view id, int run,
                                                                int step);
  absl::StatusOr<std::optional<v1::MemoryProfile>> GetMemory(std::string_view id, int run,
                                                             int stage);
  absl::StatusOr<std::optional<v1::Timeline>> GetTimeline(std::string_view id, int run, int rank);
  // By rank.
  absl::StatusOr<std::vector<v1::Trace>> Traces(std::string_view id, int run);
  absl::StatusOr<double> MedianStepSeconds(std::string_view id, int run);

  // A cursor of 0 starts a list. A page ends at `limit` items or about 2 MiB.
  absl::StatusOr<Page<v1::Job>> ListJobs(const v1::ListJobsRequest& filter, int64_t cursor,
                                         int limit);
  absl::StatusOr<Page<v1::StepMetrics>> ListMetrics(std::string_view id, int run, int64_t cursor,
                                                    int limit);
  absl::StatusOr<Page<v1::LogLine>> ListLogs(std::string_view id, int64_t cursor, int limit);

  absl::StatusOr<Page<v1::Event>> ListEvents(std::string_view id, int64_t cursor, int limit);
  absl::StatusOr<Page<v1::CheckpointSummary>> ListCheckpoints(std::string_view id, int run,
                                                              int64_t cursor, int limit);

 private:
  // `sql` selects a cursor and a serialised Item.
  template <typename Item>
  absl::StatusOr<Page<Item>> Select(std::string_view sql, Database::Values values, int64_t cursor,
                                    int limit);
  template <typename Item>
  absl::StatusOr<std::optional<Item>> SelectOne(std::string_view sql, Database::Values values);
  absl::StatusOr<std::vector<ActiveJob>> SelectJobs(std::string_view sql, Database::Values values);
  absl::Status WriteWith(ActiveJob& active, SharedDatabase::Body body);
  absl::Status CleanIfStored(ActiveJob& active, absl::Status stored);

  Database& database_;
  SharedDatabase shared_;
  absl::Mutex counts_mutex_;
  std::map<v1::Event::Kind, int64_t> event_counts_;
};

absl::Status NoSuchJob(std::string_view id);

}  // namespace lockstep
