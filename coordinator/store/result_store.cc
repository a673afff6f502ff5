#include "coordinator/store/result_store.h"

#include "common/status.h"

namespace lockstep {

absl::Status ResultStore::Add(Database& transaction, const v1::Job& job, int run,
                              const v1::Report& report) {
  const auto put = [&](const char* sql, int key, const google::protobuf::MessageLite& message) {
    return transaction.Execute(sql, {job.id(), run, key, Blob{message.SerializeAsString()}});
  };
  for (const v1::Timeline& timeline : report.timelines())
    RETURN_IF_ERROR(put("REPLACE INTO timelines VALUES (?, ?, ?, ?)", timeline.rank(), timeline));
  for (const v1::Observation& seen : report.observations())
    RETURN_IF_ERROR(put("REPLACE INTO observations VALUES (?, ?, ?, ?)", seen.step(), seen));
  for (const v1::MemoryProfile& profile : report.memory())
    RETURN_IF_ERROR(put("REPLACE INTO memory VALUES (?, ?, ?, ?)", profile.stage(), profile));
  for (const v1::Trace& trace : report.traces())
    RETURN_IF_ERROR(put("REPLACE INTO traces VALUES (?, ?, ?, ?)", trace.rank(), trace));
  for (const v1::StepMetrics& metrics : report.metrics()) {
    RETURN_IF_ERROR(transaction.Execute("REPLACE INTO metrics VALUES (?, ?, ?, ?, ?)",
                                        {job.id(), run, metrics.step(), metrics.step_seconds(),
                                         Blob{metrics.SerializeAsString()}}));
  }
  for (v1::LogLine line : report.logs()) {
    line.set_run(job.runs(run).name());
    RETURN_IF_ERROR(transaction.Execute("INSERT INTO logs (job, message) VALUES (?, ?)",
                                        {job.id(), Blob{line.SerializeAsString()}}));
  }
  return absl::OkStatus();
}

absl::Status ResultStore::DropAfter(Database& transaction, std::string_view job, int run,
                                    int step) {
  for (const char* sql : {"DELETE FROM metrics WHERE job = ? AND run = ? AND step > ?",
                          "DELETE FROM observations WHERE job = ? AND run = ? AND step > ?"})
    RETURN_IF_ERROR(transaction.Execute(sql, {job, run, step}));
  for (const char* sql : {"DELETE FROM memory WHERE job = ? AND run = ?",
                          "DELETE FROM traces WHERE job = ? AND run = ?"})
    RETURN_IF_ERROR(transaction.Execute(sql, {job, run}));
  return absl::OkStatus();
}

absl::StatusOr<ListPage<v1::StepMetrics>> ResultStore::ListMetrics(std::string_view job, int run,
                                                                   int64_t cursor, int limit) {
  return database_.ReadPage<v1::StepMetrics>(
      "SELECT step, message FROM metrics WHERE job = ? AND run = ? AND step > ? ORDER BY step",
      {job, run, cursor}, cursor, limit);
}

absl::StatusOr<ListPage<v1::LogLine>> ResultStore::ListLogs(std::string_view job, int64_t cursor,
                                                            int limit) {
  return database_.ReadPage<v1::LogLine>(
      "SELECT position, message FROM logs WHERE job = ? AND position > ? ORDER BY position",
      {job, cursor}, cursor, limit);
}

absl::StatusOr<double> ResultStore::MedianStepSeconds(std::string_view job, int run) {
  double median = 0;
  RETURN_IF_ERROR(database_.Read(
      "WITH times AS (SELECT seconds FROM metrics WHERE job = ? AND run = ?)"
      " SELECT avg(seconds) FROM (SELECT seconds FROM times ORDER BY seconds"
      " LIMIT 2 - (SELECT count(*) FROM times) % 2 OFFSET (SELECT (count(*) - 1) / 2 FROM times))",
      {job, run}, [&](const Database::Row& row) {
        median = row.Real(0);
        return absl::OkStatus();
      }));
  return median;
}

absl::StatusOr<std::optional<v1::Observation>> ResultStore::GetObservation(std::string_view job,
                                                                           int run, int step) {
  return database_.ReadMessage<v1::Observation>(
      "SELECT message FROM observations WHERE job = ? AND run = ? AND step = ?", {job, run, step});
}

absl::StatusOr<std::optional<v1::MemoryProfile>> ResultStore::GetMemory(std::string_view job,
                                                                        int run, int stage) {
  return database_.ReadMessage<v1::MemoryProfile>(
      "SELECT message FROM memory WHERE job = ? AND run = ? AND stage = ?", {job, run, stage});
}

absl::StatusOr<std::optional<v1::Timeline>> ResultStore::GetTimeline(std::string_view job, int run,
                                                                     int rank) {
  return database_.ReadMessage<v1::Timeline>(
      "SELECT message FROM timelines WHERE job = ? AND run = ? AND rank = ?", {job, run, rank});
}

absl::StatusOr<std::vector<v1::Trace>> ResultStore::GetOperatorTraces(std::string_view job,
                                                                      int run) {
  return database_.ReadMessages<v1::Trace>(
      "SELECT message FROM traces WHERE job = ? AND run = ? ORDER BY rank", {job, run});
}

}  // namespace lockstep
