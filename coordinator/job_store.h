#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/database.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Jobs and their results in SQLite. Each write is atomic and durable. Thread-safe.
class JobStore {
 public:
  // Consecutive items, and the cursor from which to ask for those that follow.
  template <typename Item>
  struct Page {
    std::vector<Item> items;
    int64_t cursor = 0;
    bool more = false;
  };

  // FailedPrecondition if a later release wrote the database.
  static absl::StatusOr<std::unique_ptr<JobStore>> Open(const Path& path);

  absl::Status Insert(const v1::Job& job, std::string_view request_id);
  absl::Status Update(const v1::Job& job);
  // Updates the job and adds what the report tells of its run number `run`.
  absl::Status Record(const v1::Job& job, int run, const v1::Report& report);
  absl::Status CommitCheckpoint(std::string_view id, int run, const v1::Checkpoint& checkpoint);
  // Returns the digests of the files that no job uses any longer.
  absl::StatusOr<std::vector<std::string>> Delete(std::string_view id);

  // NotFound for an unknown id.
  absl::StatusOr<v1::Job> Get(std::string_view id);
  absl::StatusOr<std::optional<v1::Job>> FindByRequest(std::string_view request_id);
  // Oldest first.
  absl::StatusOr<std::vector<v1::Job>> Unfinished();
  absl::StatusOr<std::optional<v1::Checkpoint>> LastCheckpoint(std::string_view id, int run);
  absl::StatusOr<std::optional<v1::Observation>> GetObservation(std::string_view id, int run,
                                                                int step);
  absl::StatusOr<std::optional<v1::MemoryProfile>> GetMemory(std::string_view id, int run,
                                                             int stage);
  absl::StatusOr<double> MedianStepSeconds(std::string_view id, int run);

  // A cursor of 0 starts a list. A page ends at `limit` items or about 2 MiB.
  absl::StatusOr<Page<v1::Job>> ListJobs(int64_t cursor, int limit);
  absl::StatusOr<Page<v1::StepMetrics>> ListMetrics(std::string_view id, int run, int64_t cursor,
                                                    int limit);
  absl::StatusOr<Page<v1::LogLine>> ListLogs(std::string_view id, int64_t cursor, int limit);

 private:
  explicit JobStore(Database database) : database_(std::move(database)) {}

  // `sql` selects a cursor and a serialised Item.
  template <typename Item>
  absl::StatusOr<Page<Item>> Select(std::string_view sql, Database::Values values, int64_t cursor,
                                    int limit);
  template <typename Item>
  absl::StatusOr<std::optional<Item>> SelectOne(std::string_view sql, Database::Values values);
  absl::Status Write(absl::FunctionRef<absl::Status()> body);
  absl::Status UseFile(std::string_view id, std::string_view digest);

  absl::Mutex mutex_;
  Database database_;
};

}  // namespace lockstep
