#include "coordinator/job_store.h"

#include <limits>

#include "common/job_state.h"
#include "common/status.h"

namespace lockstep {
namespace {

using Blob = Database::Blob;

// Each `message` column is a serialised lockstep.v1 message.
constexpr int kSchemaVersion = 1;
constexpr char kSchema[] = R"sql(
  CREATE TABLE jobs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    request_id TEXT UNIQUE,
    finished INTEGER NOT NULL,
    message BLOB);
  CREATE INDEX unfinished_jobs ON jobs (position) WHERE finished = 0;
  CREATE TABLE files (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    digest TEXT NOT NULL,
    PRIMARY KEY (job, digest));
  CREATE INDEX files_by_digest ON files (digest);
  CREATE TABLE metrics (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    run INTEGER, step INTEGER, seconds REAL, message BLOB,
    PRIMARY KEY (job, run, step));
  CREATE TABLE observations (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    run INTEGER, step INTEGER, message BLOB,
    PRIMARY KEY (job, run, step));
  CREATE TABLE checkpoints (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    run INTEGER, step INTEGER, message BLOB,
    PRIMARY KEY (job, run, step));
  CREATE TABLE memory (
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    run INTEGER, stage INTEGER, message BLOB, PRIMARY KEY (job, run, stage));
  CREATE TABLE logs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
    message BLOB);
  CREATE INDEX logs_by_job ON logs (job, position);
  PRAGMA user_version = 1;
)sql";

// Well below the 4 MiB that gRPC clients accept by default.
constexpr size_t kPageBytes = 2 << 20;

absl::Status UpdateJob(Database& database, const v1::Job& job) {
  return database.Execute("UPDATE jobs SET finished = ?, message = ? WHERE id = ?",
                          {int64_t{IsFinal(job.state())}, Blob{job.SerializeAsString()}, job.id()});
}

}  // namespace

absl::StatusOr<std::unique_ptr<JobStore>> JobStore::Open(const Path& path) {
  ASSIGN_OR_RETURN(Database database, Database::Open(path));
  int64_t version = 0;
  RETURN_IF_ERROR(database.Query("PRAGMA user_version", {}, [&](const Database::Row& row) {
    version = row.Integer(0);
    return absl::OkStatus();
  }));
  if (version > kSchemaVersion) {
    return absl::FailedPreconditionError(absl::StrCat(path.string(), " has schema version ",
                                                      version, ", and this release reads version ",
                                                      kSchemaVersion, "; upgrade Lockstep"));
  }
  if (version == 0) RETURN_IF_ERROR(database.Transaction([&] { return database.Script(kSchema); }));
  return std::unique_ptr<JobStore>(new JobStore(std::move(database)));
}

absl::Status JobStore::Write(absl::FunctionRef<absl::Status()> body) {
  const absl::MutexLock lock(mutex_);
  return database_.Transaction(body);
}

template <typename Item>
absl::StatusOr<JobStore::Page<Item>> JobStore::Select(std::string_view sql, Database::Values values,
                                                      int64_t cursor, int limit) {
  const absl::MutexLock lock(mutex_);
  Page<Item> page;
  page.cursor = cursor;
  size_t bytes = 0;
  const absl::Status status = database_.Query(sql, values, [&](const Database::Row& row) {
    page.more = std::ssize(page.items) == limit || bytes > kPageBytes;
    if (page.more) return absl::CancelledError();
    page.cursor = row.Integer(0);
    bytes += row.Bytes(1).size();
    if (page.items.emplace_back().ParseFromString(row.Bytes(1))) return absl::OkStatus();
    return absl::DataLossError("the job database has a damaged row");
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

absl::Status JobStore::UseFile(std::string_view id, std::string_view digest) {
  return database_.Execute("INSERT OR IGNORE INTO files VALUES (?, ?)", {id, digest});
}

absl::Status JobStore::Insert(const v1::Job& job, std::string_view request_id) {
  return Write([&] {
    RETURN_IF_ERROR(database_.Execute(
        "INSERT INTO jobs (id, request_id, finished, message) VALUES (?, NULLIF(?, ''), 0, ?)",
        {job.id(), request_id, Blob{job.SerializeAsString()}}));
    for (const v1::InputFile& input : job.inputs()) {
      RETURN_IF_ERROR(UseFile(job.id(), input.digest()));
    }
    return absl::OkStatus();
  });
}

absl::Status JobStore::Update(const v1::Job& job) {
  return Write([&] { return UpdateJob(database_, job); });
}

absl::Status JobStore::Record(const v1::Job& job, int run, const v1::Report& report) {
  return Write([&] {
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
    for (v1::LogLine line : report.logs()) {
      line.set_run(job.runs(run).name());
      RETURN_IF_ERROR(database_.Execute("INSERT INTO logs (job, message) VALUES (?, ?)",
                                        {job.id(), Blob{line.SerializeAsString()}}));
    }
    for (const v1::Checkpoint::Shard& shard : report.checkpoint().shards()) {
      RETURN_IF_ERROR(UseFile(job.id(), shard.digest()));
    }
    return UpdateJob(database_, job);
  });
}

absl::Status JobStore::CommitCheckpoint(std::string_view id, int run,
                                        const v1::Checkpoint& checkpoint) {
  return Write([&] {
    return database_.Execute("REPLACE INTO checkpoints VALUES (?, ?, ?, ?)",
                             {id, run, checkpoint.step(), Blob{checkpoint.SerializeAsString()}});
  });
}

absl::StatusOr<std::vector<std::string>> JobStore::Delete(std::string_view id) {
  std::vector<std::string> unused;
  RETURN_IF_ERROR(Write([&] {
    RETURN_IF_ERROR(
        database_.Query("SELECT digest FROM files AS own WHERE job = ?1 AND NOT EXISTS"
                        " (SELECT 1 FROM files WHERE digest = own.digest AND job != ?1)",
                        {id}, [&](const Database::Row& row) {
                          unused.emplace_back(row.Bytes(0));
                          return absl::OkStatus();
                        }));
    return database_.Execute("DELETE FROM jobs WHERE id = ?", {id});
  }));
  return unused;
}

absl::StatusOr<v1::Job> JobStore::Get(std::string_view id) {
  ASSIGN_OR_RETURN(auto job, SelectOne<v1::Job>("SELECT 0, message FROM jobs WHERE id = ?", {id}));
  if (job) return *std::move(job);
  return absl::NotFoundError(absl::StrCat("there is no job ", id, "; `lockstep list` shows them"));
}

absl::StatusOr<std::optional<v1::Job>> JobStore::FindByRequest(std::string_view request_id) {
  return SelectOne<v1::Job>("SELECT 0, message FROM jobs WHERE request_id = ?", {request_id});
}

absl::StatusOr<std::vector<v1::Job>> JobStore::Unfinished() {
  std::vector<v1::Job> jobs;
  for (Page<v1::Job> page = {.items = {}, .more = true}; page.more;) {
    ASSIGN_OR_RETURN(page, Select<v1::Job>("SELECT position, message FROM jobs WHERE finished = 0"
                                           " AND position > ? ORDER BY position",
                                           {page.cursor}, page.cursor, 1000));
    jobs.insert(jobs.end(), page.items.begin(), page.items.end());
  }
  return jobs;
}

absl::StatusOr<std::optional<v1::Checkpoint>> JobStore::LastCheckpoint(std::string_view id,
                                                                       int run) {
  return SelectOne<v1::Checkpoint>(
      "SELECT 0, message FROM checkpoints WHERE job = ? AND run = ? ORDER BY step DESC LIMIT 1",
      {id, run});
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

absl::StatusOr<double> JobStore::MedianStepSeconds(std::string_view id, int run) {
  const absl::MutexLock lock(mutex_);
  double median = 0;
  RETURN_IF_ERROR(database_.Query(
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

}  // namespace lockstep
