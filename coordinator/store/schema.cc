#include "coordinator/store/schema.h"

#include <array>
#include <map>
#include <set>
#include <vector>

#include "absl/log/log.h"
#include "common/formats/manifest.h"
#include "common/proto_time.h"
#include "common/spec/job_state.h"
#include "common/status.h"
#include "coordinator/store/step_store.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep {
namespace {

absl::StatusOr<std::vector<v1::Job>> AllJobs(Database& database) {
  std::vector<v1::Job> jobs;
  RETURN_IF_ERROR(database.Query("SELECT message FROM jobs", {}, [&](const Database::Row& row) {
    return row.Parse(0, jobs.emplace_back());
  }));
  return jobs;
}

// Each BLOB is a serialised lockstep.v1 message.
absl::Status ToVersion1(Database& database) {
  return database.Script(R"sql(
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
  )sql");
}

// In version 1, a run has one checkpoint, of its last step, if it succeeded, and otherwise none.
absl::Status SummariseCheckpoints(Database& database, v1::Job& job) {
  for (int index = 0; index < job.runs_size(); ++index) {
    v1::Run& run = *job.mutable_runs(index);
    if (run.attempts() > 0) *run.mutable_mesh() = run.spec().mesh();
    // Version 1 stores no attempts, so a running run must start again.
    if (run.state() == v1::RUNNING) run.set_state(v1::QUEUED);
    v1::Checkpoint checkpoint;
    RETURN_IF_ERROR(database.Query(
        "SELECT message FROM checkpoints WHERE job = ? AND run = ?", {job.id(), index},
        [&](const Database::Row& row) { return row.Parse(0, checkpoint); }));
    run.set_checkpoint_step(checkpoint.step());
    checkpoint.set_id(absl::StrCat(job.id(), ".", index));
    v1::CheckpointSummary summary;
    summary.set_step(checkpoint.step());
    summary.set_size_bytes(TensorBytes(checkpoint));
    summary.set_attempt(run.attempts());
    *summary.mutable_mesh() = run.mesh();
    *summary.mutable_create_time() = job.end_time();
    RETURN_IF_ERROR(database.Execute(
        "UPDATE checkpoints SET message = ?, summary = ? WHERE job = ? AND run = ?",
        {Blob{checkpoint.SerializeAsString()}, Blob{summary.SerializeAsString()}, job.id(),
         index}));
  }
  return database.Execute("UPDATE jobs SET message = ? WHERE id = ?",
                          {Blob{job.SerializeAsString()}, job.id()});
}

// A checkpoint of version 1 has no folder. Its shards stay among the job's `files`.
absl::Status ToVersion2(Database& database) {
  RETURN_IF_ERROR(database.Script(R"sql(
    ALTER TABLE jobs ADD COLUMN record BLOB;
    ALTER TABLE checkpoints ADD COLUMN summary BLOB;
    ALTER TABLE checkpoints ADD COLUMN folder TEXT NOT NULL DEFAULT '';
    ALTER TABLE checkpoints ADD COLUMN damaged INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE shards (
      job TEXT, run INTEGER, step INTEGER, digest TEXT, checkpoint TEXT, folder TEXT,
      PRIMARY KEY (job, run, step, digest),
      FOREIGN KEY (job, run, step) REFERENCES checkpoints ON DELETE CASCADE) WITHOUT ROWID;
    CREATE INDEX shards_by_digest ON shards (digest);
    CREATE TABLE parts (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      run INTEGER, step INTEGER, rank INTEGER, message BLOB,
      PRIMARY KEY (job, run, step, rank));
    CREATE TABLE events (
      position INTEGER PRIMARY KEY,
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      message BLOB);
    CREATE INDEX events_by_job ON events (job, position);
    CREATE TABLE traces (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      run INTEGER, rank INTEGER, message BLOB,
      PRIMARY KEY (job, run, rank));
    CREATE TABLE workers (name TEXT PRIMARY KEY, message BLOB);
    CREATE TABLE cluster (id TEXT NOT NULL);
    INSERT INTO cluster VALUES (lower(hex(randomblob(8))));
  )sql"));
  ASSIGN_OR_RETURN(std::vector<v1::Job> jobs, AllJobs(database));
  for (v1::Job& job : jobs) RETURN_IF_ERROR(SummariseCheckpoints(database, job));
  return absl::OkStatus();
}

// Earlier jobs go to the default team. Times are microseconds since 1970.
absl::Status ToVersion3(Database& database) {
  RETURN_IF_ERROR(database.Script(R"sql(
    ALTER TABLE jobs ADD COLUMN team TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD COLUMN state INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD COLUMN ended INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX jobs_by_team ON jobs (team, state);
    CREATE TABLE labels (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      key TEXT, value TEXT, PRIMARY KEY (job, key)) WITHOUT ROWID;
    CREATE TABLE timelines (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      run INTEGER, rank INTEGER, message BLOB,
      PRIMARY KEY (job, run, rank));
    CREATE TABLE teams (name TEXT PRIMARY KEY, message BLOB);
    CREATE TABLE tokens (name TEXT PRIMARY KEY, digest TEXT NOT NULL, message BLOB);
    CREATE TABLE promises (
      digest TEXT, team TEXT, count INTEGER NOT NULL, time INTEGER NOT NULL,
      PRIMARY KEY (digest, team)) WITHOUT ROWID;
  )sql"));
  ASSIGN_OR_RETURN(std::vector<v1::Job> jobs, AllJobs(database));
  for (v1::Job& job : jobs) {
    job.set_team(kDefaultTeam);
    RETURN_IF_ERROR(database.Execute(
        "UPDATE jobs SET team = ?, state = ?, ended = ?, message = ? WHERE id = ?",
        {job.team(), int64_t{job.state()}, absl::ToUnixMicros(FromProto(job.end_time())),
         Blob{job.SerializeAsString()}, job.id()}));
    for (const auto& [key, value] : job.spec().labels())
      RETURN_IF_ERROR(
          database.Execute("INSERT INTO labels VALUES (?, ?, ?)", {job.id(), key, value}));
  }
  return absl::OkStatus();
}

// Reduces the observations of a comparison as StepStore does those that arrive. Version 3 has every
// step whole, with its subjects only where they change.
absl::Status DigestObservations(Database& database, const v1::Job& job) {
  std::map<int, StepLayout> layouts;
  // The candidates that have differed, each with whether that was in its batch.
  std::set<std::pair<int, bool>> differed;
  for (int step = 0;; ++step) {
    std::map<int, StepDigest> digests;
    for (int run = 0; run < job.runs_size(); ++run) {
      ASSIGN_OR_RETURN(
          const auto rows,
          database.QueryTexts("SELECT message FROM observations WHERE job = ? AND run = ?"
                              " AND step = ?",
                              {job.id(), run, step}));
      if (rows.empty()) continue;
      v1::Observation observation;
      RETURN_IF_ERROR(ParseStored(rows[0], observation));
      if (!observation.subjects().empty() || !layouts.contains(run)) {
        const StepLayout& layout =
            layouts.insert_or_assign(run, StepLayout(observation)).first->second;
        RETURN_IF_ERROR(
            database.Execute("INSERT OR IGNORE INTO layouts VALUES (?, ?, ?)",
                             {job.id(), layout.id(), Blob{layout.subjects().SerializeAsString()}}));
      }
      ASSIGN_OR_RETURN(digests[run], layouts.at(run).Digest(observation));
      RETURN_IF_ERROR(database.Execute(
          "INSERT INTO steps VALUES (?, ?, ?, ?, ?)",
          {job.id(), run, step, layouts.at(run).id(), Blob{digests[run].ToBytes()}}));
    }
    if (digests.empty()) return absl::OkStatus();
    std::set<int> kept;
    for (const int candidate : PartnersOf(job, 0)) {
      if (!digests.contains(0) || !digests.contains(candidate)) continue;
      const StepDigest& ours = digests[0];
      const StepDigest& theirs = digests[candidate];
      for (const bool in_batch : {false, true}) {
        const bool differs = in_batch ? ours.Of(v1::BATCH) != theirs.Of(v1::BATCH) : ours != theirs;
        if (!differs || !differed.emplace(candidate, in_batch).second) continue;
        kept.insert({0, candidate});
        RETURN_IF_ERROR(database.Execute("INSERT INTO differences VALUES (?, ?, ?, ?)",
                                         {job.id(), candidate, int64_t{in_batch}, step}));
      }
    }
    for (const auto& [run, digest] : digests) {
      if (kept.contains(run) || IsKeptWhole(job, run, step)) continue;
      RETURN_IF_ERROR(
          database.Execute("DELETE FROM observations WHERE job = ? AND run = ? AND step = ?",
                           {job.id(), run, step}));
    }
  }
}

// `progress` has the last step of each run whose results count. In `files` and `promises`, the
// column `digest` now holds an input's name in the InputStore.
absl::Status ToVersion4(Database& database) {
  RETURN_IF_ERROR(database.Script(R"sql(
    ALTER TABLE cluster ADD COLUMN storage TEXT NOT NULL DEFAULT '';
    CREATE INDEX deleted_jobs ON jobs (id) WHERE state < 0;
    CREATE INDEX jobs_by_end ON jobs (ended) WHERE finished = 1;
    CREATE INDEX checkpoints_by_folder ON checkpoints (folder);
    CREATE TABLE progress (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      run INTEGER, attempt TEXT NOT NULL, step INTEGER NOT NULL,
      PRIMARY KEY (job, run)) WITHOUT ROWID;
    INSERT INTO progress SELECT job, run, '', max(step) FROM
      (SELECT job, run, step FROM metrics UNION ALL SELECT job, run, step FROM observations)
      GROUP BY job, run;
    CREATE TABLE receipts (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      run INTEGER, lease TEXT, sequence INTEGER, lines INTEGER,
      PRIMARY KEY (job, run, lease)) WITHOUT ROWID;
    CREATE TABLE steps (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      run INTEGER, step INTEGER, layout INTEGER, digest BLOB,
      PRIMARY KEY (job, run, step));
    CREATE TABLE layouts (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      id INTEGER, message BLOB,
      PRIMARY KEY (job, id));
    CREATE TABLE differences (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      run INTEGER, in_batch INTEGER, step INTEGER,
      PRIMARY KEY (job, run, in_batch)) WITHOUT ROWID;
    CREATE TABLE tokenised (
      job TEXT NOT NULL REFERENCES jobs (id) ON DELETE CASCADE,
      key TEXT, digest TEXT, checkpoint TEXT UNIQUE, folder TEXT UNIQUE,
      PRIMARY KEY (job, key));
    CREATE TABLE objects (
      name TEXT PRIMARY KEY, digest TEXT, key TEXT UNIQUE, bytes INTEGER, etag TEXT);
    CREATE INDEX objects_by_digest ON objects (digest);
    CREATE TABLE holds (id TEXT PRIMARY KEY, expires INTEGER NOT NULL);
    CREATE TABLE held (
      hold TEXT NOT NULL REFERENCES holds (id),
      name TEXT, checkpoint TEXT, team TEXT,
      PRIMARY KEY (hold, name));
    CREATE INDEX held_by_name ON held (name);
    CREATE INDEX held_by_checkpoint ON held (checkpoint);
  )sql"));
  ASSIGN_OR_RETURN(const std::vector<v1::Job> jobs, AllJobs(database));
  for (const v1::Job& job : jobs) {
    if (job.runs_size() > 1) RETURN_IF_ERROR(Within(job.id(), DigestObservations(database, job)));
  }
  return absl::OkStatus();
}

constexpr std::array kMigrations = {ToVersion1, ToVersion2, ToVersion3, ToVersion4};

// A database of version 3 or earlier can give pages back only after it has been rewritten once.
// That needs room for a copy, so it is tried at each start until it succeeds.
void AllowShrinking(Database& database) {
  if (database.Pragma("auto_vacuum").value_or(0) != 0) return;
  const absl::Status status = database.Script("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
  LOG_IF(WARNING, !status.ok()) << "the job database cannot shrink yet: " << status.message();
}

}  // namespace

absl::Status Migrate(Database& database) {
  ASSIGN_OR_RETURN(int64_t version, database.Pragma("user_version"));
  if (version > std::ssize(kMigrations)) {
    return absl::FailedPreconditionError(absl::StrCat(
        database.path().string(), " has schema version ", version,
        ", and this release reads version ", kMigrations.size(), "; upgrade Lockstep"));
  }
  if (version < std::ssize(kMigrations)) {
    RETURN_IF_ERROR(database.Transaction([&] {
      while (version < std::ssize(kMigrations))
        RETURN_IF_ERROR(kMigrations.at(version++)(database));
      return database.Script(absl::StrCat("PRAGMA user_version = ", version).c_str());
    }));
  }
  AllowShrinking(database);
  return absl::OkStatus();
}

}  // namespace lockstep
