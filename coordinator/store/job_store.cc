#include "coordinator/store/job_store.h"

#include <algorithm>
#include <limits>

#include "common/io/json.h"
#include "common/proto_time.h"
#include "common/spec/job_state.h"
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
  return database.Execute(
      "UPDATE jobs SET finished = ?, state = ?, ended = ?, message = ?, record = ? WHERE id = ?",
      {int64_t{IsFinal(job.state())}, int64_t{job.state()},
       absl::ToUnixMicros(FromProto(job.end_time())), Blob{job.SerializeAsString()},
       Blob{active.record.SerializeAsString()}, job.id()});
}

// Takes the first column of each row, unless it is empty.
auto Into(std::vector<std::string>& texts) {
  return [&texts](const Database::Row& row) {
    if (!row.Bytes(0).empty()) texts.emplace_back(row.Bytes(0));
    return absl::OkStatus();
  };
}

}  // namespace

absl::Status JobStore::CleanIfStored(ActiveJob& active, absl::Status stored) {
  active.is_dirty = !stored.ok();
  if (!stored.ok()) return stored;
  const absl::MutexLock lock(counts_mutex_);
  for (const v1::Event& event : std::exchange(active.events, {})) ++event_counts_[event.kind()];
  return stored;
}

absl::Status JobStore::WriteWith(ActiveJob& active, SharedDatabase::Body body) {
  return CleanIfStored(active, shared_.Write([&] {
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
  const absl::Status status = shared_.Read(sql, values, [&](const Database::Row& row) {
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
  RETURN_IF_ERROR(shared_.Read(sql, values, [&](const Database::Row& row) {
    RETURN_IF_ERROR(row.Parse(0, jobs.emplace_back().job));
    return row.Parse(1, jobs.back().record);
  }));
  return jobs;
}

absl::Status JobStore::Insert(ActiveJob& active, std::string_view request_id) {
  shared_.Replenish();
  const v1::Job& job = active.job;
  return WriteWith(active, [&] {
    RETURN_IF_ERROR(database_.Execute(
        "INSERT INTO jobs (id, request_id, finished, team) VALUES (?, NULLIF(?, ''), 0, ?)",
        {job.id(), request_id, job.team()}));
    for (const auto& [key, value] : job.spec().labels()) {
      RETURN_IF_ERROR(
          database_.Execute("INSERT INTO labels VALUES (?, ?, ?)", {job.id(), key, value}));
    }
    for (const v1::InputFile& input : job.inputs()) {
      RETURN_IF_ERROR(database_.Execute("INSERT OR IGNORE INTO files VALUES (?, ?)",
                                        {job.id(), input.digest()}));
    }
    return absl::OkStatus();
  });
}

absl::Status JobStore::Update(ActiveJob& active) {
  return CleanIfStored(active, shared_.WriteUrgently([&] { return UpdateJob(database_, active); }));
}

absl::Status JobStore::Rewind(ActiveJob& active, int run, int step) {
  shared_.Replenish();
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
  const auto write = [&] {
    for (const v1::Timeline& timeline : report.timelines()) {
      RETURN_IF_ERROR(
          database_.Execute("REPLACE INTO timelines VALUES (?, ?, ?, ?)",
                            {job.id(), run, timeline.rank(), Blob{timeline.SerializeAsString()}}));
    }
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
    return UpdateJob(database_, active);
  };
  return CleanIfStored(active, shared_.WriteLazily(write));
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
  return shared_.WriteUrgently([&] {
    return database_.Execute(
        "UPDATE checkpoints SET damaged = 1, summary = ? WHERE job = ? AND run = ? AND step = ?",
        {Blob{summary.SerializeAsString()}, id, run, summary.step()});
  });
}

absl::StatusOr<JobStore::Garbage> JobStore::Delete(std::string_view id) {
  Garbage garbage;
  RETURN_IF_ERROR(shared_.WriteUrgently([&] {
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

absl::StatusOr<std::string> JobStore::ClusterId() {
  std::vector<std::string> ids;
  RETURN_IF_ERROR(shared_.Read("SELECT id FROM cluster", {}, Into(ids)));
  if (ids.empty()) return absl::DataLossError("the job database has lost its id");
  return ids[0];
}

absl::StatusOr<ActiveJob> JobStore::Get(std::string_view id) {
  ASSIGN_OR_RETURN(auto jobs, SelectJobs("SELECT message, record FROM jobs WHERE id = ?", {id}));
  if (!jobs.empty()) return std::move(jobs[0]);
  return NoSuchJob(id);
}

absl::StatusOr<std::optional<v1::Job>> JobStore::FindByRequest(std::string_view request_id) {
  return SelectOne<v1::Job>("SELECT 0, message FROM jobs WHERE request_id = ?", {request_id});
}

absl::StatusOr<std::vector<ActiveJob>> JobStore::Unfinished() {
  return SelectJobs("SELECT message, record FROM jobs WHERE finished = 0 ORDER BY position", {});
}

absl::StatusOr<std::vector<std::string>> JobStore::EndedBy(absl::Time time) {
  return shared_.Texts(
      "SELECT id FROM jobs WHERE finished AND ended <= ? AND NOT EXISTS (SELECT 1 FROM labels"
      " WHERE job = id AND key = 'keep' AND lower(value) IN ('true', 'yes'))",
      {absl::ToUnixMicros(time)});
}

absl::StatusOr<std::map<std::pair<std::string, v1::State>, int64_t>> JobStore::CountJobs() {
  std::map<std::pair<std::string, v1::State>, int64_t> counts;
  RETURN_IF_ERROR(shared_.Read("SELECT team, state, count(*) FROM jobs GROUP BY team, state", {},
                               [&](const Database::Row& row) {
                                 const auto state = static_cast<v1::State>(row.Integer(1));
                                 counts[{std::string(row.Bytes(0)), state}] = row.Integer(2);
                                 return absl::OkStatus();
                               }));
  return counts;
}

std::map<v1::Event::Kind, int64_t> JobStore::CountEvents() {
  const absl::MutexLock lock(counts_mutex_);
  return event_counts_;
}

absl::StatusOr<std::optional<v1::Checkpoint>> JobStore::WholeCheckpoint(std::string_view id,
                                                                        int run, int ranks) {
  std::optional<v1::Checkpoint> whole;
  RETURN_IF_ERROR(shared_.Read(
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
  RETURN_IF_ERROR(shared_.Read(
      "SELECT message, summary, folder FROM checkpoints WHERE job = ? AND run = ?"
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
      shared_.Read("SELECT max(step) FROM checkpoints WHERE job = ? AND run = ? AND NOT damaged",
                   {id, run}, [&](const Database::Row& row) {
                     step = static_cast<int>(row.Integer(0));
                     return absl::OkStatus();
                   }));
  return step;
}

absl::StatusOr<std::string> JobStore::FolderOfShard(std::string_view digest,
                                                    std::string_view checkpoint) {
  std::vector<std::string> folders;
  RETURN_IF_ERROR(
      shared_.Read("SELECT folder FROM shards WHERE digest = ? AND ? IN ('', checkpoint) LIMIT 1",
                   {digest, checkpoint}, Into(folders)));
  return folders.empty() ? "" : folders[0];
}

absl::StatusOr<std::set<std::string>> JobStore::FoldersInUse() {
  std::vector<std::string> folders;
  RETURN_IF_ERROR(shared_.Read("SELECT folder FROM checkpoints", {}, Into(folders)));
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

absl::StatusOr<std::optional<v1::Timeline>> JobStore::GetTimeline(std::string_view id, int run,
                                                                  int rank) {
  return SelectOne<v1::Timeline>(
      "SELECT 0, message FROM timelines WHERE job = ? AND run = ? AND rank = ?", {id, run, rank});
}

absl::StatusOr<std::vector<v1::Trace>> JobStore::Traces(std::string_view id, int run) {
  std::vector<v1::Trace> traces;
  RETURN_IF_ERROR(
      shared_.Read("SELECT message FROM traces WHERE job = ? AND run = ? ORDER BY rank", {id, run},
                   [&](const Database::Row& row) { return row.Parse(0, traces.emplace_back()); }));
  return traces;
}

absl::StatusOr<double> JobStore::MedianStepSeconds(std::string_view id, int run) {
  double median = 0;
  RETURN_IF_ERROR(shared_.Read(
      "WITH times AS (SELECT seconds FROM metrics WHERE job = ? AND run = ?)"
      " SELECT avg(seconds) FROM (SELECT seconds FROM times ORDER BY seconds"
      " LIMIT 2 - (SELECT count(*) FROM times) % 2 OFFSET (SELECT (count(*) - 1) / 2 FROM times))",
      {id, run}, [&](const Database::Row& row) {
        median = row.Real(0);
        return absl::OkStatus();
      }));
  return median;
}

absl::StatusOr<JobStore::Page<v1::Job>> JobStore::ListJobs(const v1::ListJobsRequest& filter,
                                                           int64_t cursor, int limit) {
  int64_t states = filter.states().empty() ? -1 : 0;
  for (const int state : filter.states()) states |= int64_t{1} << state;
  Json labels = Json::object();
  for (const auto& [key, value] : filter.labels()) labels[key] = value;
  // Those have an index, which spares a walk through all stored jobs.
  const bool wants_only_unfinished =
      !filter.states().empty() && std::ranges::none_of(filter.states(), [](int state) {
        return IsFinal(static_cast<v1::State>(state));
      });
  const std::string sql = absl::StrCat(
      "SELECT position, message FROM jobs WHERE position < ? AND (1 << state) & ?",
      wants_only_unfinished ? " AND finished = 0" : "",
      " AND ? IN ('', team) AND NOT EXISTS (SELECT 1 FROM json_each(?) AS wanted WHERE NOT EXISTS"
      " (SELECT 1 FROM labels WHERE job = jobs.id AND key = wanted.key AND value = wanted.value))"
      " ORDER BY position DESC");
  return Select<v1::Job>(sql,
                         {cursor == 0 ? std::numeric_limits<int64_t>::max() : cursor, states,
                          filter.team(), labels.dump()},
                         cursor, limit);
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

absl::Status NoSuchJob(std::string_view id) {
  return absl::NotFoundError(absl::StrCat("there is no job ", id, "; `lockstep list` shows them"));
}

}  // namespace lockstep
