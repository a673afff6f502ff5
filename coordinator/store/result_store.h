#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/store/shared_database.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// Stores what ranks report as they train: metrics, log lines, observations, memory profiles,
// timelines and operator traces. Thread-safe.
//
// A run is identified by its job's id and its index in `Job.runs`.
class ResultStore {
 public:
  // `database` must outlive the store.
  explicit ResultStore(SharedDatabase& database) : database_(database) {}

  // The static functions are steps of the transactions in Stores.
  static absl::Status Add(Database& transaction, const v1::Job& job, int run,
                          const v1::Report& report);
  // Drops the results that the run will report again when it restarts after `step`. Log lines and
  // timelines stay.
  static absl::Status DropAfter(Database& transaction, std::string_view job, int run, int step);

  // Lists a run's metrics by step. The cursor is a step.
  absl::StatusOr<ListPage<v1::StepMetrics>> ListMetrics(std::string_view job, int run,
                                                        int64_t cursor, int limit);
  // Lists the log lines of all of a job's runs, in the order in which they arrived.
  absl::StatusOr<ListPage<v1::LogLine>> ListLogs(std::string_view job, int64_t cursor, int limit);
  // Returns 0 for a run without metrics.
  absl::StatusOr<double> MedianStepSeconds(std::string_view job, int run);

  absl::StatusOr<std::optional<v1::Observation>> GetObservation(std::string_view job, int run,
                                                                int step);
  absl::StatusOr<std::optional<v1::MemoryProfile>> GetMemory(std::string_view job, int run,
                                                             int stage);
  absl::StatusOr<std::optional<v1::Timeline>> GetTimeline(std::string_view job, int run, int rank);
  // Returns the operator traces of a replay, ordered by rank.
  absl::StatusOr<std::vector<v1::Trace>> GetOperatorTraces(std::string_view job, int run);

 private:
  SharedDatabase& database_;
};

}  // namespace lockstep
