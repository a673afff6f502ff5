#include "coordinator/store/result_store.h"

#include <algorithm>

#include "common/status.h"

namespace lockstep {

namespace {

// A line has no key, so a receipt keeps a repeated report from adding it again.
absl::Status AddLogLines(Database& transaction, const ReportOrigin& origin,
                         const v1::Report& report, int begin, int end) {
  ASSIGN_OR_RETURN(const auto is_new,
                   transaction.QueryTexts(
                       "INSERT INTO receipts VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE"
                       " SET sequence = ?4, lines = ?5 WHERE (sequence, lines) < (?4, ?5)"
                       " RETURNING 1",
                       {origin.job.id(), origin.run, origin.lease, origin.sequence, end}));
  for (int index = begin; index < end && !is_new.empty(); ++index) {
    v1::LogLine line = report.logs(index);
    line.set_run(origin.job.runs(origin.run).name());
    RETURN_IF_ERROR(transaction.Execute("INSERT INTO logs (job, message) VALUES (?, ?)",
                                        {origin.job.id(), Blob{line.SerializeAsString()}}));
  }
  return absl::OkStatus();
}

}  // namespace

void ResultStore::Prepare(const ReportOrigin& origin, const v1::Report& report, RowWrites& writes) {
  const auto put = [&](const char* sql, int key, const google::protobuf::MessageLite& message) {
    const std::string bytes = message.SerializeAsString();
    writes.Add(bytes.size(), [&origin, sql, key, bytes](Database& to) {
      return to.Execute(sql, {origin.job.id(), origin.run, key, Blob{bytes}});
    });
  };
  for (const v1::Timeline& timeline : report.timelines())
    put("REPLACE INTO timelines VALUES (?, ?, ?, ?)", timeline.rank(), timeline);
  for (const v1::MemoryProfile& profile : report.memory())
    put("REPLACE INTO memory VALUES (?, ?, ?, ?)", profile.stage(), profile);
  for (const v1::Trace& trace : report.traces())
    put("REPLACE INTO traces VALUES (?, ?, ?, ?)", trace.rank(), trace);
  constexpr int kLinesAtOnce = 32;
  for (int begin = 0; begin < report.logs_size(); begin += kLinesAtOnce) {
    const int end = std::min(begin + kLinesAtOnce, report.logs_size());
    writes.Add(size_t{kLinesAtOnce} << 11, [&origin, &report, begin, end](Database& to) {
      return AddLogLines(to, origin, report, begin, end);
    });
  }
  int reached = report.observations().empty() ? -1 : report.observations().rbegin()->step();
  for (const v1::StepMetrics& metrics : report.metrics()) {
    reached = std::max(reached, metrics.step());
    writes.Add(0, [&origin, &metrics](Database& to) {
      return to.Execute("REPLACE INTO metrics VALUES (?, ?, ?, ?, ?)",
                        {origin.job.id(), origin.run, metrics.step(), metrics.step_seconds(),
                         Blob{metrics.SerializeAsString()}});
    });
  }
  if (reached < 0) return;
  writes.Add(0, [&origin, reached](Database& to) {
    return to.Execute(
        "INSERT INTO progress VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET step = max(step, "
        "?4)",
        {origin.job.id(), origin.run, origin.attempt, reached});
  });
}

// Deleting the later steps would take long. Readers pass over them, and the attempt replaces them.
absl::Status ResultStore::Rewind(Database& transaction, std::string_view job, int run,
                                 std::string_view attempt, int step) {
  for (const char* sql : {"DELETE FROM memory WHERE job = ? AND run = ?",
                          "DELETE FROM traces WHERE job = ? AND run = ?",
                          "DELETE FROM receipts WHERE job = ? AND run = ?"})
    RETURN_IF_ERROR(transaction.Execute(sql, {job, run}));
  // A run that starts afresh observes step 0 again.
  return transaction.Execute("REPLACE INTO progress VALUES (?, ?, ?, ?)",
                             {job, run, attempt, step == 0 ? -1 : step});
}

absl::StatusOr<bool> ResultStore::IsCurrent(Database& transaction, const ReportOrigin& origin) {
  // The migration to schema version 4 names no attempt.
  ASSIGN_OR_RETURN(
      const auto later,
      transaction.QueryTexts(
          "SELECT 1 FROM progress WHERE job = ? AND run = ? AND attempt NOT IN ('', ?)",
          {origin.job.id(), origin.run, origin.attempt}));
  return later.empty();
}

absl::StatusOr<ListPage<v1::StepMetrics>> ResultStore::ListMetrics(std::string_view job, int run,
                                                                   int64_t cursor, int limit) {
  return database_.ReadPage<v1::StepMetrics>(
      "SELECT step, message FROM metrics WHERE job = ?1 AND run = ?2 AND step > ?3"
      " AND step <= (SELECT step FROM progress WHERE job = ?1 AND run = ?2) ORDER BY step",
      {job, run, cursor}, cursor, limit);
}

absl::StatusOr<ListPage<v1::LogLine>> ResultStore::ListLogs(std::string_view job, int64_t cursor,
                                                            int limit) {
  return database_.ReadPage<v1::LogLine>(
      "SELECT position, message FROM logs WHERE job = ? AND position > ? ORDER BY position",
      {job, cursor}, cursor, limit);
}

absl::StatusOr<double> ResultStore::MedianStepSeconds(std::string_view job, int run) {
  constexpr size_t kMostSteps = 1'000'000;
  constexpr int kStepsAtOnce = 1000;
  std::vector<double> times;
  int64_t cursor = INT64_MAX;
  for (size_t wanted = 0; times.size() == wanted && wanted < kMostSteps; wanted += kStepsAtOnce) {
    RETURN_IF_ERROR(database_.Read(
        "SELECT step, seconds FROM metrics WHERE job = ?1 AND run = ?2 AND step <= min(?3,"
        " (SELECT step FROM progress WHERE job = ?1 AND run = ?2)) ORDER BY step DESC LIMIT ?4",
        {job, run, cursor, kStepsAtOnce}, [&](const Database::Row& row) {
          cursor = row.Integer(0) - 1;
          times.push_back(row.Real(1));
          return absl::OkStatus();
        }));
  }
  if (times.empty()) return 0.0;
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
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
