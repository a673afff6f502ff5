#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/store/active_job.h"
#include "coordinator/store/shared_database.h"

namespace lockstep {

// Stores jobs with their labels, their events and the names of their inputs. Thread-safe.
//
// Saving a job stores its pending events too. The job is then clean, or dirty if the write failed.
class JobStore {
 public:
  // `database` must outlive the store.
  explicit JobStore(SharedDatabase& database) : database_(database) {}

  // Saves a new job. Unless `request_key` is empty, FindByRequest finds the job under it.
  // `input_names` are the names of its inputs in the InputStore. `more` runs in the same
  // transaction.
  absl::Status Insert(
      ActiveJob& active, std::string_view request_key,
      std::span<const std::string> input_names = {},
      SharedDatabase::Body more = [](Database&) { return absl::OkStatus(); });
  // Saves a job that is stored already. This works on a full disk too.
  absl::Status Save(ActiveJob& active);
  // Runs `body` and saves the job in one transaction, so that a crash keeps both or neither.
  absl::Status SaveWith(ActiveJob& active, SharedDatabase::WriteMode mode,
                        SharedDatabase::Body body);

  // Makes a job unknown, and leaves its rows to Stores::PurgeSome. This works on a full disk too.
  absl::Status MarkDeleted(std::string_view id);

  // Returns NotFound for an unknown id.
  absl::StatusOr<ActiveJob> Get(std::string_view id);
  absl::StatusOr<v1::State> StateOf(std::string_view id);
  absl::StatusOr<std::optional<v1::Job>> FindByRequest(std::string_view request_key);
  // Returns the unfinished jobs, the oldest first.
  absl::StatusOr<std::vector<ActiveJob>> Unfinished();
  // Returns the ids of the jobs that had ended by `time`, except those labelled `keep: true`.
  absl::StatusOr<std::vector<std::string>> EndedBy(absl::Time time);

  // Lists the jobs that match `filter`, the newest first.
  absl::StatusOr<ListPage<v1::Job>> List(const v1::ListJobsRequest& filter, int64_t cursor,
                                         int limit);
  // Lists a job's events, the oldest first.
  absl::StatusOr<ListPage<v1::Event>> ListEvents(std::string_view id, int64_t cursor, int limit);

  // Counts the stored jobs by team and state.
  absl::StatusOr<std::map<std::pair<std::string, v1::State>, int64_t>> CountJobs();
  // Counts the events that this object has stored, which are those since the coordinator started.
  std::map<v1::Event::Kind, int64_t> CountEvents();

 private:
  absl::StatusOr<std::vector<ActiveJob>> Select(std::string_view sql, Database::Values values);

  SharedDatabase& database_;
  absl::Mutex counts_mutex_;
  std::map<v1::Event::Kind, int64_t> event_counts_;
};

// The `state` column of a job that is marked as deleted.
inline constexpr int64_t kDeletedState = -1;

// The NotFound error for a job that does not exist, or that the caller may not see.
absl::Status NoSuchJob(std::string_view id);

}  // namespace lockstep
