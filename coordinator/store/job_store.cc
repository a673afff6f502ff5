#include "coordinator/store/job_store.h"

#include <algorithm>
#include <limits>

#include "common/io/json.h"
#include "common/proto_time.h"
#include "common/spec/job_state.h"
#include "common/status.h"

namespace lockstep {
namespace {

absl::Status WriteJob(Database& transaction, const ActiveJob& active) {
  const v1::Job& job = active.job;
  for (const v1::Event& event : active.events) {
    RETURN_IF_ERROR(transaction.Execute("INSERT INTO events (job, message) VALUES (?, ?)",
                                        {job.id(), Blob{event.SerializeAsString()}}));
  }
  return transaction.Execute(
      "UPDATE jobs SET finished = ?, state = ?, ended = ?, message = ?, record = ? WHERE id = ?",
      {int64_t{IsFinal(job.state())}, int64_t{job.state()},
       absl::ToUnixMicros(FromProto(job.end_time())), Blob{job.SerializeAsString()},
       Blob{active.record.SerializeAsString()}, job.id()});
}

}  // namespace

absl::Status JobStore::Insert(ActiveJob& active, std::string_view request_key,
                              std::span<const std::string> input_names, SharedDatabase::Body more) {
  database_.RefillReserve();
  const v1::Job& job = active.job;
  return SaveWith(active, SharedDatabase::WriteMode::kDurable, [&](Database& transaction) {
    RETURN_IF_ERROR(transaction.Execute(
        "INSERT INTO jobs (id, request_id, finished, team) VALUES (?, NULLIF(?, ''), 0, ?)",
        {job.id(), request_key, job.team()}));
    for (const auto& [key, value] : job.spec().labels()) {
      RETURN_IF_ERROR(
          transaction.Execute("INSERT INTO labels VALUES (?, ?, ?)", {job.id(), key, value}));
    }
    for (const std::string& name : input_names) {
      RETURN_IF_ERROR(
          transaction.Execute("INSERT OR IGNORE INTO files VALUES (?, ?)", {job.id(), name}));
    }
    return more(transaction);
  });
}

absl::Status JobStore::Save(ActiveJob& active) {
  return SaveWith(active, SharedDatabase::WriteMode::kUrgent,
                  [](Database&) { return absl::OkStatus(); });
}

absl::Status JobStore::SaveWith(ActiveJob& active, SharedDatabase::WriteMode mode,
                                SharedDatabase::Body body) {
  const absl::Status saved = database_.Write(mode, [&](Database& transaction) {
    RETURN_IF_ERROR(body(transaction));
    return WriteJob(transaction, active);
  });
  active.is_dirty = !saved.ok();
  if (!saved.ok()) return saved;
  const absl::MutexLock lock(counts_mutex_);
  for (const v1::Event& event : std::exchange(active.events, {})) ++event_counts_[event.kind()];
  return absl::OkStatus();
}

absl::Status JobStore::MarkDeleted(std::string_view id) {
  return database_.Execute(
      "UPDATE jobs SET state = ?, finished = 1, request_id = NULL, message = NULL, record = NULL"
      " WHERE id = ?",
      {kDeletedState, id});
}

absl::StatusOr<std::vector<ActiveJob>> JobStore::Select(std::string_view sql,
                                                        Database::Values values) {
  std::vector<ActiveJob> jobs;
  RETURN_IF_ERROR(database_.Read(sql, values, [&](const Database::Row& row) {
    RETURN_IF_ERROR(row.Parse(0, jobs.emplace_back().job));
    return row.Parse(1, jobs.back().record);
  }));
  return jobs;
}

absl::StatusOr<ActiveJob> JobStore::Get(std::string_view id) {
  ASSIGN_OR_RETURN(auto jobs,
                   Select("SELECT message, record FROM jobs WHERE id = ? AND state >= 0", {id}));
  if (!jobs.empty()) return std::move(jobs[0]);
  return NoSuchJob(id);
}

absl::StatusOr<v1::State> JobStore::StateOf(std::string_view id) {
  absl::StatusOr<v1::State> state = NoSuchJob(id);
  RETURN_IF_ERROR(database_.Read("SELECT state FROM jobs WHERE id = ? AND state >= 0", {id},
                                 [&](const Database::Row& row) {
                                   state = static_cast<v1::State>(row.Integer(0));
                                   return absl::OkStatus();
                                 }));
  return state;
}

absl::StatusOr<std::optional<v1::Job>> JobStore::FindByRequest(std::string_view request_key) {
  return database_.ReadMessage<v1::Job>("SELECT message FROM jobs WHERE request_id = ?",
                                        {request_key});
}

absl::StatusOr<std::vector<ActiveJob>> JobStore::Unfinished() {
  return Select("SELECT message, record FROM jobs WHERE finished = 0 ORDER BY position", {});
}

absl::StatusOr<std::vector<std::string>> JobStore::EndedBy(absl::Time time) {
  return database_.ReadTexts(
      "SELECT id FROM jobs WHERE finished = 1 AND ended <= ? AND state >= 0 AND NOT EXISTS"
      " (SELECT 1 FROM labels WHERE job = id AND key = 'keep' AND lower(value) IN ('true', 'yes'))",
      {absl::ToUnixMicros(time)});
}

absl::StatusOr<ListPage<v1::Job>> JobStore::List(const v1::ListJobsRequest& filter, int64_t cursor,
                                                 int limit) {
  int64_t states = filter.states().empty() ? -1 : 0;
  for (const int state : filter.states()) states |= int64_t{1} << state;
  Json labels = Json::object();
  for (const auto& [key, value] : filter.labels()) labels[key] = value;
  // The unfinished jobs have an index, which spares a scan of all stored jobs.
  const bool wants_only_unfinished =
      !filter.states().empty() && std::ranges::none_of(filter.states(), [](int state) {
        return IsFinal(static_cast<v1::State>(state));
      });
  const std::string sql = absl::StrCat(
      "SELECT position, message FROM jobs WHERE position < ? AND state >= 0"
      " AND (1 << state) & ?",
      wants_only_unfinished ? " AND finished = 0" : "",
      " AND ? IN ('', team) AND NOT EXISTS (SELECT 1 FROM json_each(?) AS wanted WHERE NOT EXISTS"
      " (SELECT 1 FROM labels WHERE job = jobs.id AND key = wanted.key AND value = wanted.value))"
      " ORDER BY position DESC");
  return database_.ReadPage<v1::Job>(sql,
                                     {cursor == 0 ? std::numeric_limits<int64_t>::max() : cursor,
                                      states, filter.team(), labels.dump()},
                                     cursor, limit);
}

absl::StatusOr<ListPage<v1::Event>> JobStore::ListEvents(std::string_view id, int64_t cursor,
                                                         int limit) {
  return database_.ReadPage<v1::Event>(
      "SELECT position, message FROM events WHERE job = ? AND position > ? ORDER BY position",
      {id, cursor}, cursor, limit);
}

absl::StatusOr<std::map<std::pair<std::string, v1::State>, int64_t>> JobStore::CountJobs() {
  std::map<std::pair<std::string, v1::State>, int64_t> counts;
  RETURN_IF_ERROR(
      database_.Read("SELECT team, state, count(*) FROM jobs WHERE state >= 0 GROUP BY team, state",
                     {}, [&](const Database::Row& row) {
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

absl::Status NoSuchJob(std::string_view id) {
  return absl::NotFoundError(absl::StrCat("there is no job ", id, "; `lockstep list` shows them"));
}

}  // namespace lockstep
