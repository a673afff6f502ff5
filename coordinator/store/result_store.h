#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/row_writes.h"
#include "coordinator/store/shared_database.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Says whose report is being stored.
struct ReportOrigin {
  const v1::Job& job;
  int run;
  std::string_view attempt;
  // The worker's lease, and the report's number among that worker's reports of the attempt.
  std::string_view lease;
  int64_t sequence;
};

// Stores what ranks report as they train: metrics, log lines, memory profiles, timelines and
// operator traces. Thread-safe.
//
// A run is identified by its job's id and its index in `Job.runs`.
class ResultStore {
 public:
  // `database` must outlive the store.
  explicit ResultStore(SharedDatabase& database) : database_(database) {}

  // Adds to `writes` what stores a worker's report. The arguments must outlive the writes.
  static void Prepare(const ReportOrigin& origin, const v1::Report& report, RowWrites& writes);

  // Within a transaction, forgets the results that the run will report again when `attempt` starts
  // after `step`, and takes no more from earlier attempts. Log lines and timelines stay.
  static absl::Status Rewind(Database& transaction, std::string_view job, int run,
                             std::string_view attempt, int step);

  // Within a transaction, returns whether no later attempt of the run has started.
  static absl::StatusOr<bool> IsCurrent(Database& transaction, const ReportOrigin& origin);

  // Lists a run's metrics by step. The cursor is a step.
  absl::StatusOr<ListPage<v1::StepMetrics>> ListMetrics(std::string_view job, int run,
                                                        int64_t cursor, int limit);
  // Lists the log lines of all of a job's runs, in the order in which they arrived.
  absl::StatusOr<ListPage<v1::LogLine>> ListLogs(std::string_view job, int64_t cursor, int limit);
  // Returns the median of the last million steps, or 0 for a run without metrics.
  absl::StatusOr<double> MedianStepSeconds(std::string_view job, int run);

  absl::StatusOr<std::optional<v1::MemoryProfile>> GetMemory(std::string_view job, int run,
                                                             int stage);
  absl::StatusOr<std::optional<v1::Timeline>> GetTimeline(std::string_view job, int run, int rank);
  // Returns the operator traces of a replay, ordered by rank.
  absl::StatusOr<std::vector<v1::Trace>> GetOperatorTraces(std::string_view job, int run);

 private:
  SharedDatabase& database_;
};

}  // namespace lockstep
