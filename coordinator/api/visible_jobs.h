#pragma once

#include <string>

#include "coordinator/api/components.h"

namespace lockstep {

// The jobs that one caller may see. The errors are those of the RPCs.
class Catalogue {
 public:
  // The arguments must outlive it.
  Catalogue(Parts& parts, const Caller& caller) : parts_(parts), caller_(caller) {}

  // As the coordinator has it, with the probes among its runs.
  absl::StatusOr<v1::Job> Find(const std::string& id) const;
  // As the API shows it.
  absl::StatusOr<v1::Job> Get(const std::string& id) const;
  absl::StatusOr<int> FindRun(const std::string& id, const std::string& run) const;
  absl::StatusOr<JobStore::Page<v1::Job>> List(v1::ListJobsRequest filter, int64_t cursor,
                                               int limit) const;

  absl::StatusOr<v1::Checkpoint> Checkpoint(const v1::GetCheckpointRequest& request) const;
  absl::StatusOr<v1::MemoryProfile> Memory(const std::string& id, const std::string& run,
                                           int stage) const;
  absl::StatusOr<v1::Timeline> Timeline(const v1::GetTimelineRequest& request) const;
  absl::StatusOr<v1::Distances> Distances(const std::string& id, const std::string& run,
                                          bool of_twins) const;

 private:
  Parts& parts_;
  const Caller& caller_;
};

}  // namespace lockstep
