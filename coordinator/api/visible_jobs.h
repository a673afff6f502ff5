#pragma once

#include <string>

#include "coordinator/api/components.h"

namespace lockstep {

// Reads jobs and their results on behalf of one caller. To a caller whose token is limited to a
// team, the jobs of other teams are NotFound. The other errors are those that the RPCs document.
class VisibleJobs {
 public:
  // The arguments must outlive this object.
  VisibleJobs(Components& components, const Caller& caller)
      : components_(components), caller_(caller) {}

  // Returns a job as the coordinator holds it, with its probes among its runs.
  absl::StatusOr<v1::Job> Find(const std::string& id) const;
  // Returns a job as the API shows it.
  absl::StatusOr<v1::Job> Get(const std::string& id) const;
  // Returns the index of a job's run or probe. An empty name means the first run.
  absl::StatusOr<int> FindRun(const std::string& id, const std::string& run) const;
  absl::StatusOr<ListPage<v1::Job>> List(v1::ListJobsRequest filter, int64_t cursor,
                                         int limit) const;

  absl::StatusOr<SavedCheckpoint> Checkpoint(const v1::GetCheckpointRequest& request) const;
  absl::StatusOr<v1::MemoryProfile> Memory(const std::string& id, const std::string& run,
                                           int stage) const;
  absl::StatusOr<v1::Timeline> Timeline(const v1::GetTimelineRequest& request) const;
  absl::StatusOr<v1::Distances> Distances(const std::string& id, const std::string& run,
                                          bool of_twins) const;

 private:
  Components& components_;
  const Caller& caller_;
};

}  // namespace lockstep
