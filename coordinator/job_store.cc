#include "coordinator/job_store.h"

#include <limits>

#include "common/job_state.h"
#include "common/status.h"

namespace lockstep {
namespace {

using Blob = Database::Blob;

// Well below the 4 MiB that gRPC clients accept by default.
constexpr size_t kPageBytes = 2 << 20;

absl::Status UpdateJob(Database& database, const ActiveJob& active) {
  const v1::Job& job = active.job;
  for (const v1::Event& event : active.events) {
    RETURN_IF_ERROR(database.Execute("INSERT INTO events (job, message) VALUES (?, ?)",
                                     {job.id(), Blob{event.SerializeAsString()}}));
  }
  return database.Execute("UPDATE jobs SET finished = ?, message = ?, record = ? WHERE id = ?",
                          {int64_t{IsFinal(job.state())}, Blob{job.SerializeAsString()},
                           Blob{active.record.SerializeAsString()}, job.id()});
}

absl::Status CleanIfStored(ActiveJob& active, absl::Status stored) {
  active.is_dirty = !stored.ok();
  if (stored.ok()) active.events.clear();
  return stored;
}

// Takes the first column of each row, unless it is empty.
auto Into(std::vector<std::string>& texts) {
  return [&texts](const Database::Row& row) {
    if (!row.Bytes(0).empty()) texts.emplace_back(row.Bytes(0));
    return absl::OkStatus();
  };
}

}  // namespace

absl::Status JobStore::Read(std::string_view sql, Database::Values values,
                            absl::FunctionRef<absl::Status(const Database::Row&)> on_row) {
  const absl::MutexLock lock(mutex_);
  return database_.Query(sql, values, on_row);
}

absl::Status JobStore::Write(Body body) {
  const absl::MutexLock lock(mutex_);
  return database_.Transaction(body);
}

absl::Status JobStore::WriteUrgently(Body body) {
  const absl::MutexLock lock(mutex_);
  absl::Status status = database_.Transaction(body);
  if (!absl::IsResourceExhausted(status)) return status;
  reserve_.Release();
  // An emptied log is written again from its start, and needs no new space.
  database_.Script("PRAGMA wal_checkpoint(RESTART)").IgnoreError();
  status = database_.Transaction(body);
  reserve_.Take();
  return status;
}

absl::Status JobStore::WriteWith(ActiveJob& active, Body body) {
  return CleanIfStored(active, Write([&] {
                         RETURN_IF_ERROR(body());
                         return UpdateJob(database_, active);
                       }));
}

template <typename Item>
absl::StatusOr<JobStore::Page<Item>> JobStore::Select(std::string_view sql, Database::Values values,
                                                      int64_t cursor, int limit) {
  Page<Item> page;
  page.cursor = cursor;
  size_t bytes = 0;
  const absl::Status status = Read(sql, values, [&](const Database::Row& row) {
    page.more = std::ssize(page.items) == limit || bytes > kPageBytes;
    if (page.more) return absl::CancelledError();
    page.cursor = row.Integer(0);
    bytes += row.Bytes(1).size();
    return row.Parse(1, page.items.emplace_back());
  });
  if (!page.more) RETURN_IF_ERROR(status);
  return page;
}

template <typename Item>
absl::StatusOr<std::optional<Item>> JobStore::SelectOne(std::string_view sql,
                                                        Database::Values values) {
  ASSIGN_OR_RETURN(Page<Item> page, Select<Item>(sql, values, 0, 1));
  if (page.items.empty()) return std::nullopt;
  return std::move(page.items[0]);
}

absl::StatusOr<std::vector<ActiveJob>> JobStore::SelectJobs(std::string_view sql,
                                                            Database::Values values) {
  std::vector<ActiveJob> jobs;
  RETURN_IF_ERROR(Read(sql, values, [&](const Database::Row& row) {
    RETURN_IF_ERROR(row.Parse(0, jobs.emplace_back().job));
    return row.Parse(1, jobs.back().record);
  }));
  return jobs;
}

absl::Status JobStore::Insert(ActiveJob& active, std::string_view request_id) {
  // Room that was made since the disk was full goes to the reserve first.
  reserve_.Take();
  const v1::Job& job = active.job;
  return WriteWith(active, [&] {
    RETURN_IF_ERROR(database_.Execute(
        "INSERT INTO jobs (id, request_id, finished) VALUES (?, NULLIF(?, ''), 0)",
        {job.id(), request_id}));
    for (const v1::InputFile& input : job.inputs()) {
      RETURN_IF_ERROR(database_.Execute("INSERT OR IGNORE INTO files VALUES (?, ?)",
                                        {job.id(), input.digest()}));
    }
    return absl::OkStatus();
  });
}

absl::Status JobStore::Update(ActiveJob& active) {
  return CleanIfStored(active, WriteUrgently([&] { return UpdateJob(database_, active); }));
}

absl::Status JobStore::Rewind(ActiveJob& active, int run, int step) {
  reserve_.Take();
  return WriteWith(active, [&] {
    for (const char* sql : {"DELETE FROM metrics WHERE job = ? AND run = ? AND step > ?",
                            "DELETE FROM observations WHERE job = ? AND run = ? AND step > ?"})
      RETURN_IF_ERROR(database_.Execute(sql, {active.job.id(), run, step}));
    for (const char* sql : {"DELETE FROM parts WHERE job = ? AND run = ?",
                            "DELETE FROM memory WHERE job = ? AND run = ?",
                            "DELETE FROM traces WHERE job = ? AND run = ?"})
      RETURN_IF_ERROR(database_.Execute(sql, {active.job.id(), run}));
    return absl::OkStatus();
  });
}

absl::Status JobStore::Record(ActiveJob& active, int run, const v1::Report& report) {
  const v1::Job& job = active.job;
  return WriteWith(active, [&] {
    for (const v1::StepMetrics& metrics : report.metrics()) {
      RETURN_IF_ERROR(database_.Execute("REPLACE INTO metrics VALUES (?, ?, ?, ?, ?)",
                                        {job.id(), run, metrics.step(), metrics.step_seconds(),
                                         Blob{metrics.SerializeAsString()}}));
    }
    for (const v1::Observation& observation : report.observations()) {
      RETURN_IF_ERROR(database_.Execute(
          "REPLACE INTO observations VALUES (?, ?, ?, ?)",
          {job.id(), run, observation.step(), Blob{observation.SerializeAsString()}}));
    }
    for (const v1::MemoryProfile& profile : report.memory()) {
      RETURN_IF_ERROR(
          database_.Execute("REPLACE INTO memory VALUES (?, ?, ?, ?)",
                            {job.id(), run, profile.stage(), Blob{profile.SerializeAsString()}}));
    }
    for (const v1::Trace& trace : report.traces()) {
      RETURN_IF_ERROR(
          database_.Execute("REPLACE INTO traces VALUES (?, ?, ?, ?)",
                            {job.id(), run, trace.rank(), Blob{trace.SerializeAsString()}}));
    }
    for (v1::LogLine line : report.logs()) {
      line.set_run(job.runs(run).name());
      RETURN_IF_ERROR(database_.Execute("INSERT INTO logs (job, message) VALUES (?, ?)",
                                        {job.id(), Blob{line.SerializeAsString()}}));
    }
    for (const v1::CheckpointPart& part : report.parts()) {
      RETURN_IF_ERROR(database_.Execute("REPLACE INTO parts VALUES (?, ?, ?, ?, ?)",
                                        {job.id(), run, part.checkpoint().step(), part.rank(),
                                         Blob{part.checkpoint().SerializeAsString()}}));
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<JobStore::Garbage> JobStore::Commit(ActiveJob& active, int run,
                                                   const SavedCheckpoint& checkpoint, int keep) {
  const std::string& id = active.job.id();
  const v1::Checkpoint& manifest = checkpoint.manifest;
  const int step = manifest.step();
  Garbage garbage;
  RETURN_IF_ERROR(WriteWith(active, [&] {
    RETURN_IF_ERROR(database_.Execute("DELETE FROM parts WHERE job = ? AND run = ? AND step <= ?",
                                      {id, run, step}));
    RETURN_IF_ERROR(database_.Query(
        "DELETE FROM checkpoints WHERE job = ? AND run = ? AND step = ? RETURNING folder",
        {id, run, step}, Into(garbage.folders)));
    RETURN_IF_ERROR(
        database_.Execute("INSERT INTO checkpoints (job, run, step, message, summary, folder)"
                          " VALUES (?, ?, ?, ?, ?, ?)",
                          {id, run, step, Blob{manifest.SerializeAsString()},
                           Blob{checkpoint.summary.SerializeAsString()}, checkpoint.folder}));
    for (const v1::Checkpoint::Shard& shard : manifest.shards()) {
      RETURN_IF_ERROR(
          database_.Execute("INSERT OR IGNORE INTO shards VALUES (?, ?, ?, ?, ?, ?)",
                            {id, run, step, shard.digest(), manifest.id(), checkpoint.folder}));
    }
    return database_.Query(
        "DELETE FROM checkpoints WHERE job = ?1 AND run = ?2 AND step < (SELECT step FROM"
        " checkpoints WHERE job = ?1 AND run = ?2 AND NOT damaged ORDER BY step DESC"
        " LIMIT 1 OFFSET ?3) RETURNING folder",
        {id, run, keep - 1}, Into(garbage.folders));
  }));
  return garbage;
}

absl::Status JobStore::MarkDamaged(std::string_view id, int run,
                                   const v1::CheckpointSummary& summary) {
  return WriteUrgently([&] {
    return database_.Execute(
        "UPDATE checkpoints SET damaged = 1, summary = ? WHERE job = ? AND run = ? AND step = ?",
        {Blob{summary.SerializeAsString()}, id, run, summary.step()});
  });
}

absl::StatusOr<JobStore::Garbage> JobStore::Delete(std::string_view id) {
  Garbage garbage;
  RETURN_IF_ERROR(WriteUrgently([&] {
    garbage = {};
    RETURN_IF_ERROR(
        database_.Query("SELECT digest FROM files AS own WHERE job = ?1 AND NOT EXISTS"
                        " (SELECT 1 FROM files WHERE digest = own.digest AND job != ?1)",
                        {id}, Into(garbage.inputs)));
    RETURN_IF_ERROR(database_.Query("SELECT folder FROM checkpoints WHERE job = ?", {id},
                                    Into(garbage.folders)));
    return database_.Execute("DELETE FROM jobs WHERE id = ?", {id});
  }));
  return garbage;
}

absl::Status JobStore::PutWorker(const v1::WorkerRecord& record) {
  return WriteUrgently([&] {
    return database_.Execute("REPLACE INTO workers VALUES (?, ?)",
                             {record.name(), Blob{record.SerializeAsString()}});
  });
}

absl::StatusOr<std::string> JobStore::ClusterId() {
  std::vector<std::string> ids;
  RETURN_IF_ERROR(Read("SELECT id FROM cluster", {}, Into(ids)));
  if (ids.empty()) return absl::DataLossError("the job database has lost its id");
  return ids[0];
}

absl::StatusOr<ActiveJob> JobStore::Get(std::string_view id) {
  ASSIGN_OR_RETURN(auto jobs, SelectJobs("SELECT message, record FROM jobs WHERE id = ?", {id}));
  if (!jobs.empty()) return std::move(jobs[0]);
  return absl::NotFoundError(absl::StrCat("there is no job ", id, "; `lockstep list` shows them"));
}

absl::StatusOr<std::optional<v1::Job>> JobStore::FindByRequest(std::string_view request_id) {
  return SelectOne<v1::Job>("SELECT 0, message FROM jobs WHERE request_id = ?", {request_id});
}

absl::StatusOr<std::vector<ActiveJob>> JobStore::Unfinished() {
  return SelectJobs("SELECT message, record FROM jobs WHERE finished = 0 ORDER BY position", {});
}

absl::StatusOr<std::vector<v1::WorkerRecord>> JobStore::Workers() {
  std::vector<v1::WorkerRecord> records;
  RETURN_IF_ERROR(Read("SELECT message FROM workers", {}, [&](const Database::Row& row) {
    return row.Parse(0, records.emplace_back());
  }));
  return records;
}

absl::StatusOr<std::optional<v1::Checkpoint>> JobStore::WholeCheckpoint(std::string_view id,
                                                                        int run, int ranks) {
  std::optional<v1::Checkpoint> whole;
  RETURN_IF_ERROR(Read(
      "SELECT message FROM parts WHERE job = ?1 AND run = ?2 AND step = (SELECT step FROM parts"
      " WHERE job = ?1 AND run = ?2 GROUP BY step HAVING count(*) = ?3 ORDER BY step LIMIT 1)"
      " ORDER BY rank",
      {id, run, ranks}, [&](const Database::Row& row) {
        v1::Checkpoint part;
        RETURN_IF_ERROR(row.Parse(0, part));
        (whole ? *whole : whole.emplace()).MergeFrom(part);
        return absl::OkStatus();
      }));
  return whole;
}

absl::StatusOr<std::optional<JobStore::SavedCheckpoint>> JobStore::GetCheckpoint(
    std::string_view id, int run, std::optional<int> step) {
  std::optional<SavedCheckpoint> found;
  RETURN_IF_ERROR(
      Read("SELECT message, summary, folder FROM checkpoints WHERE job = ? AND run = ?"
           " AND iif(?, step = ?, NOT damaged) ORDER BY step DESC LIMIT 1",
           {id, run, int64_t{step.has_value()}, step.value_or(0)}, [&](const Database::Row& row) {
             found.emplace().folder = row.Bytes(2);
             RETURN_IF_ERROR(row.Parse(0, found->manifest));
             return row.Parse(1, found->summary);
           }));
  return found;
}

absl::StatusOr<int> JobStore::CheckpointStep(std::string_view id, int run) {
  int step = 0;
  RETURN_IF_ERROR(
      Read("SELECT max(step) FROM checkpoints WHERE job = ? AND run = ? AND NOT damaged", {id, run},
           [&](const Database::Row& row) {
             step = static_cast<int>(row.Integer(0));
             return absl::OkStatus();
           }));
  return step;
}

absl::StatusOr<std::string> JobStore::FolderOfShard(std::string_view digest,
                                                    std::string_view checkpoint) {
  std::vector<std::string> folders;
  RETURN_IF_ERROR(
      Read("SELECT folder FROM shards WHERE digest = ? AND ? IN ('', checkpoint) LIMIT 1",
           {digest, checkpoint}, Into(folders)));
  return folders.empty() ? "" : folders[0];
}

absl::StatusOr<std::set<std::string>> JobStore::FoldersInUse() {
  std::vector<std::string> folders;
  RETURN_IF_ERROR(Read("SELECT folder FROM checkpoints", {}, Into(folders)));
  ASSIGN_OR_RETURN(const std::vector<ActiveJob> unfinished, Unfinished());
  for (const ActiveJob& active : unfinished) {
    for (const v1::AttemptRecord& attempt : active.record.attempts())
      folders.push_back(attempt.id());
  }
  return std::set(folders.begin(), folders.end());
}

absl::StatusOr<std::optional<v1::Observation>> JobStore::GetObservation(std::string_view id,
                                                                        int run, int step) {
  return SelectOne<v1::Observation>(
      "SELECT 0, message FROM observations WHERE job = ? AND run = ? AND step = ?",
      {id, run, step});
}

absl::StatusOr<std::optional<v1::MemoryProfile>> JobStore::GetMemory(std::string_view id, int run,
                                                                     int stage) {
  return SelectOne<v1::MemoryProfile>(
      "SELECT 0, message FROM memory WHERE job = ? AND run = ? AND stage = ?", {id, run, stage});
}

absl::StatusOr<std::vector<v1::Trace>> JobStore::Traces(std::string_view id, int run) {
  std::vector<v1::Trace> traces;
  RETURN_IF_ERROR(
      Read("SELECT message FROM traces WHERE job = ? AND run = ? ORDER BY rank", {id, run},
           [&](const Database::Row& row) { return row.Parse(0, traces.emplace_back()); }));
  return traces;
}

absl::StatusOr<double> JobStore::MedianStepSeconds(std::string_view id, int run) {
  double median = 0;
  RETURN_IF_ERROR(Read(
      "WITH times AS (SELECT seconds FROM metrics WHERE job = ? AND run = ?)"
      " SELECT avg(seconds) FROM (SELECT seconds FROM times ORDER BY seconds"
      " LIMIT 2 - (SELECT count(*) FROM times) % 2 OFFSET (SELECT (count(*) - 1) / 2 FROM times))",
      {id, run}, [&](const Database::Row& row) {
        median = row.Real(0);
        return absl::OkStatus();
      }));
  return median;
}

absl::StatusOr<JobStore::Page<v1::Job>> JobStore::ListJobs(int64_t cursor, int limit) {
  return Select<v1::Job>(
      "SELECT position, message FROM jobs WHERE position < ? ORDER BY position DESC",
      {cursor == 0 ? std::numeric_limits<int64_t>::max() : cursor}, cursor, limit);
}

absl::StatusOr<JobStore::Page<v1::StepMetrics>> JobStore::ListMetrics(std::string_view id, int run,
                                                                      int64_t cursor, int limit) {
  return Select<v1::StepMetrics>(
      "SELECT step, message FROM metrics WHERE job = ? AND run = ? AND step > ? ORDER BY step",
      {id, run, cursor}, cursor, limit);
}

absl::StatusOr<JobStore::Page<v1::LogLine>> JobStore::ListLogs(std::string_view id, int64_t cursor,
                                                               int limit) {
  return Select<v1::LogLine>(
      "SELECT position, message FROM logs WHERE job = ? AND position > ? ORDER BY position",
      {id, cursor}, cursor, limit);
}

absl::StatusOr<JobStore::Page<v1::Event>> JobStore::ListEvents(std::string_view id, int64_t cursor,
                                                               int limit) {
  return Select<v1::Event>(
      "SELECT position, message FROM events WHERE job = ? AND position > ? ORDER BY position",
      {id, cursor}, cursor, limit);
}

absl::StatusOr<JobStore::Page<v1::CheckpointSummary>> JobStore::ListCheckpoints(std::string_view id,
                                                                                int run,
                                                                                int64_t cursor,
                                                                                int limit) {
  return Select<v1::CheckpointSummary>(
      "SELECT step, summary FROM checkpoints WHERE job = ? AND run = ? AND step > ? ORDER BY step",
      {id, run, cursor}, cursor, limit);
}

}  // namespace lockstep
